"""Puts commands and requests through a server's own code: own_parsers.py SERVER IN.json OUT.json

It needs that server on the import path, and starts nothing. A refusal comes back as `error`.
"""

import argparse
import json
import sys
from pathlib import Path

import torch

SHOWN = "model_tag model_path served_model_name port quantization default_chat_template_kwargs"


def vllm():
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    platforms.current_platform = CpuPlatform()

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))

    def parse(command):
        assert command[0] == "vllm"
        arguments = parser.parse_args(command[1:])
        serve.validate(arguments)
        # vLLM's parser takes any text for these, and the server looks them up as it starts.
        assert arguments.quantization in (None, *QUANTIZATION_METHODS)
        assert arguments.tool_call_parser in (None, *ToolParserManager.list_registered())
        assert arguments.reasoning_parser in ("", *ReasoningParserManager.list_registered())
        return arguments

    return parse, ChatCompletionRequest, CompletionRequest


def sglang():
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)

    def parse(command):
        assert command[:3] == ["python", "-m", "sglang.launch_server"]
        return parser.parse_args(command[3:])

    return parse, ChatCompletionRequest, CompletionRequest


def sglang_generate(case):
    from pydantic import TypeAdapter
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    request = GenerateReqInput(**case)
    TypeAdapter(GenerateReqInput).validate_python(case)
    request.normalize_batch_and_arguments()
    assert request.is_single
    assert request.token_ids_logprob == case["token_ids_logprob"]
    SamplingParams(**request.sampling_params).verify(vocab_size=8)
    return {}


def main(server, source, target):
    # PyPI's torchvision is built for CUDA, and imports beside a CPU torch only if these exist.
    for name in ("nms", "qnms") if not torch.version.cuda else ():
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    parse, chat, completion = {"vllm": vllm, "sglang": sglang}[server]()

    def read(case):
        try:
            if isinstance(case, list):
                return {k: v for k, v in vars(parse(case)).items() if k in SHOWN.split()}
            if "input_ids" in case:
                return sglang_generate(case)
            kind = chat if "messages" in case else completion
            kind.model_validate(case)
            return {"unknown": sorted(case.keys() - kind.model_fields.keys())}
        except (Exception, SystemExit) as error:
            return {"error": repr(error)}

    Path(target).write_text(json.dumps([*map(read, json.loads(Path(source).read_text()))]))


if __name__ == "__main__":
    main(*sys.argv[1:])
