# yaml-language-server: $schema=recipe.schema.json
meta:
  project: tickets
  run_name: tickets # the model's name when it is served

hardware:
  name: local # any device: a GPU if there is one, or else the CPU

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: local
  path: ../tickets.csv
  columns: {input: text, output: category}
  seq_len: 256 # tokens; a longer row is cut
  packing: false # so that a batch is a number of rows
  dedupe: {minhash: true} # near duplicates go too

autotune:
  budget_seconds: 10

train:
  backend: trl_local # the built-in trainer
  method: {kind: lora}
  optimizer: {lr: 0.001}
  schedule: {epochs: 3, warmup_ratio: 0.1}
  batch: {per_device: 8, grad_accum: 1}

eval: # A model that does measurably worse here does not go live.
  harness: {tasks: []} # lm-eval's tasks, such as mmlu
  suites:
    - name: held_out # 20 of your rows, which training leaves out
      path: tickets.test.jsonl
      metric: exact_match # the answers are labels or a few words

quantize:
  enabled: false # FP8 weights are faster on a GPU only

automation: # while `xtrain up` runs
  nightly: false
  on_new_data: false
