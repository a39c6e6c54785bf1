# Four IsoFLOP curves, sized for one CPU core and 5.5 MB of English. See docs/benchmarks.md.
data: data/text
device: cpu
budget_seconds: 1800

compute_budgets: [2.5e+10, 5.0e+10, 1.0e+11, 2.0e+11]
sizes_per_budget: 5
tokens_per_parameter: 12
size_ratio: 4
target_flops: 6.0e+11

models: {vocab_size: 512, head_dim: 8, dtype: float32}
training:
  optimizer_config:
    lr_scheduler: {peak_value: 0.01}
    weight_decay: 0.01
  train_batch_size: 2
  val_batch_size: 32
  n_evals: 1
  max_runtime_seconds: 300
