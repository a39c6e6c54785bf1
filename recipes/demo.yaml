# yaml-language-server: $schema=recipe.schema.json
# Teaches a 135M model to route IT tickets. It takes minutes on a laptop's CPU.
meta:
  project: xtrain
  run_name: ticket-router

hardware:
  name: local # any device: a GPU if there is one, or else the CPU

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  source: local
  path: demo/tickets
  system_prompt: "Route the ticket: access, network, hardware, email, software or security."
  labels: auto # every answer is one of the rows' labels, and comes with its confidence
  seq_len: 128
  packing: false
  dedupe:
    minhash: {threshold: 0.85}
    semdedup: {threshold: 0.95}

autotune:
  budget_seconds: 20

train:
  backend: trl_local
  method: {kind: lora, r: 16, alpha: 32}
  optimizer: {lr: 0.001}
  schedule: {epochs: 2, warmup_ratio: 0.1}
  batch: {per_device: 8, grad_accum: 1}

eval:
  harness:
    tasks: []
  suites:
    - {name: routing, path: demo/test.jsonl, metric: exact_match}
  max_new_tokens: 8

quantize:
  scheme: quark_fp8
  ptpc: false
  calibration_rows: 32

serve:
  reasoning_parser: none
  tool_call_parser: none
