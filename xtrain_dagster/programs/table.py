"""Each program, and what `xtrain backend install` puts into its environment."""

from dataclasses import dataclass

LLAMA_CPP = "llama.cpp"
"""It is compiled and has no Python environment, so it is not among PROGRAMS."""


@dataclass(frozen=True)
class Program:
    name: str
    packages: tuple[str, ...] = ()
    """The program first. They are installed with what they require, less `left_out`."""
    left_out: tuple[str, ...] = ()
    """Patterns of names."""
    beside: tuple[str, ...] = ()
    """Requirements that the program needs and does not declare."""
    image: str | None = None
    """For a program that needs more than pip can install."""
    is_server: bool = False
    """Its wheels are compiled against one torch, so on a GPU it brings its own."""
    rocm_index: str | None = None
    """Where a server's makers keep its ROCm wheels."""
    rocm_python: str | None = None
    """The one Python version that those are built for."""


# PyPI's builds of these are tied to one CUDA torch.
_CUDA_BUILDS = ("xformers", "torchvision")
_SERVER_KERNELS = (
    *("torch*", "timm", "cuda-*", "nvidia-cu*", "nvidia-mathdx", "nvshmem*", "pynvvideocodec"),
    *("flashinfer-*", "*-kernels", "sgl-*", "sglang-kernel", "tilelang", "tokenspeed-*"),
    *("fastsafetensors", "instanttensor"),
)

PROGRAMS = {
    program.name: program
    for program in (
        Program(
            "axolotl",
            ("axolotl==0.19.0",),
            left_out=(
                *_CUDA_BUILDS,
                # Its chat window, cloud launcher, dashboards, buckets and evaluation: xtrain's job.
                *("gradio", "modal", "trackio", "tensorboard", "openenv-core", "optimum"),
                *("s3fs", "gcsfs", "adlfs", "ocifs", "lm-eval"),
            ),
        ),
        Program(
            "unsloth",
            ("unsloth==2026.10.9", "unsloth-zoo==2026.10.9"),
            left_out=(*_CUDA_BUILDS, "diffusers"),
        ),
        Program("torchtune", ("torchtune==0.6.1",), beside=("torchao==0.10.0", "bitsandbytes")),
        # The package of this name on PyPI is someone else's.
        Program("primus", image="rocm/primus:v26.7"),
        Program(
            "vllm",
            ("vllm==0.35.0",),
            left_out=_SERVER_KERNELS,
            is_server=True,
            rocm_index="https://wheels.vllm.ai/rocm/0.35.0/rocm100",
            rocm_python="3.12",
        ),
        Program("sglang", ("sglang==1.0.1",), left_out=_SERVER_KERNELS, is_server=True),
    )
}
