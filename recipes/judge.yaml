# yaml-language-server: $schema=recipe.schema.json
# A judge marks free-text replies, which are model-written. It is tested first, and a judge as
# small as this one may be refused: then name a larger one.
meta: {project: xtrain, run_name: judge}
hardware: {name: local}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
autotune: {budget_seconds: 20}

data:
  source: local
  path: teacher/replies.jsonl
  test_split: 0.4
  seq_len: 128
  packing: false

train:
  backend: trl_local
  method: {kind: lora, r: 16, alpha: 32}
  optimizer: {lr: 0.001}
  schedule: {epochs: 3, warmup_ratio: 0.1}
  batch: {per_device: 4, grad_accum: 1}

eval:
  harness: {tasks: []}
  suites:
    - name: replies
      metric: judge
      rubric: It sends the person to the same team, or gives the same advice, as the reference.
  judge: HuggingFaceTB/SmolLM2-1.7B-Instruct
  # judge: {url: https://api.example.com/v1, model: NAME, api_key_env: MY_KEY, max_requests: 500}
  max_new_tokens: 64

quantize: {enabled: false}
serve: {reasoning_parser: none, tool_call_parser: none}
