# yaml-language-server: $schema=recipe.schema.json
# A teacher labels 60 tickets from two examples of each team. All the data is model-written.
meta: {project: xtrain, run_name: teacher-answers}
hardware: {name: local}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
autotune: {budget_seconds: 20}

teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
# teacher: {url: https://api.example.com/v1, model: NAME, api_key_env: MY_KEY, max_requests: 400}

data:
  source: local
  path: teacher/tickets.csv
  columns: {input: ticket, output: team}
  generate: answers
  labels: [access, network, hardware, email, software, security]
  system_prompt: "Route the ticket: access, network, hardware, email, software or security."
  seq_len: 128
  packing: false

train:
  backend: trl_local
  method: {kind: lora, r: 16, alpha: 32}
  optimizer: {lr: 0.001}
  schedule: {epochs: 5, warmup_ratio: 0.1}
  batch: {per_device: 4, grad_accum: 1}

eval:
  harness: {tasks: []}
  suites:
    - {name: routing, path: demo/test.jsonl, metric: exact_match}

quantize: {enabled: false}
serve: {reasoning_parser: none, tool_call_parser: none}
