# yaml-language-server: $schema=recipe.schema.json
# A teacher writes questions on a handbook, and the model learns to answer without it.
# The handbook and the test's questions are model-written.
meta: {project: xtrain, run_name: teacher-questions}
hardware: {name: local}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
autotune: {budget_seconds: 20}

teacher: HuggingFaceTB/SmolLM2-1.7B-Instruct
# teacher: {url: https://api.example.com/v1, model: NAME, api_key_env: MY_KEY, max_requests: 100}

data:
  source: local
  path: methods/handbook.txt # or a folder of Markdown, text, HTML, PDF and Word files
  generate: questions
  questions_per_passage: 10
  seq_len: 128
  packing: false

train:
  backend: trl_local
  method: {kind: lora, r: 16, alpha: 32}
  optimizer: {lr: 0.001}
  schedule: {epochs: 10, warmup_ratio: 0.1}
  batch: {per_device: 4, grad_accum: 1}

eval:
  harness: {tasks: []}
  suites:
    - {name: facts, path: teacher/questions.jsonl, metric: contains}
  max_new_tokens: 32

quantize: {enabled: false}
serve: {reasoning_parser: none, tool_call_parser: none}
