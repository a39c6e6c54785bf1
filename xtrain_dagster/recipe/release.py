"""The recipe's `serve`, `publish` and `receipt` sections."""

from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, field_validator, model_validator

from xtrain_dagster.base.addresses import check_algorand_address, check_ethereum_address
from xtrain_dagster.recipe.section import Section, Variable


class Serve(Section):
    backend: Literal["vllm-rocm", "sglang", "llama.cpp"] = "vllm-rocm"
    """The server that the bundle's command starts."""
    reasoning_parser: Literal[
        "auto",
        "deepseek_r1",
        "deepseek_v3",
        "gemma4",
        "glm45",
        "gpt_oss",
        "mistral",
        "qwen3",
        "none",
    ] = "auto"
    """How the server separates reasoning from the answer. `auto` goes by the chat template."""
    tool_call_parser: Literal[
        "auto",
        "deepseek_v3",
        "deepseek_v31",
        "gemma4",
        "glm45",
        "glm47",
        "gpt_oss",
        "hermes",
        "lfm2",
        "llama3_json",
        "llama4_pythonic",
        "mistral",
        "olmo3",
        "qwen3_coder",
        "none",
    ] = "auto"
    """How the server reads tool calls. `auto` goes by the chat template."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Cards to serve on. It must divide the model's attention heads."""
    slots: int = Field(default=8, ge=1, le=256)
    """The requests that llama.cpp works on at once."""
    max_model_len: int = Field(default=8192, ge=512)
    """The longest context served. It may not exceed the model's own."""
    port: int = Field(default=8000, ge=1024, le=65535)
    """The server's port."""
    image: str | None = None
    """The container image in the Kubernetes manifest, in place of the server's ROCm image."""


class ServeSection(Serve):
    """These fields are no part of a release. `xtrain serve` reads them from the recipe."""

    capture: bool = Field(default=False, exclude_if=lambda capture: not capture)
    """Keep each request and its answer, for feedback, review, shadowing and drift."""
    capture_days: float = Field(default=30, gt=0, le=36_500, exclude_if=lambda days: days == 30)
    """How long a captured request is kept. One that got feedback stays with the feedback."""


class HuggingFace(Section):
    repo: str
    """The Hub repository to upload to."""
    private: bool | None = None
    """Without it, a new repository is private, and one that exists keeps its visibility."""


class Lighthouse(Section):
    api_key_env: Variable = "LIGHTHOUSE_API_KEY"
    """The variable that holds the Lighthouse key."""
    api_url: str = "https://upload.lighthouse.storage/api/v0/add"
    """Lighthouse's upload route."""
    gateway: str = "https://gateway.lighthouse.storage"
    """Asked whether an upload that got no answer has arrived."""


class Mindx(Section):
    api_url: str = "https://mindx.pythai.net/v1/agents"
    """mindX's registration route."""
    register_as_capability: bool = True
    """Whether to register with mindX."""
    api_key_env: Variable | None = None
    """The variable that holds mindX's key. Without it, only the fallback switch sends one."""
    fallback_model: str | None = Field(default=None, min_length=1, max_length=256)
    """Switch the live mindX's fallback model to this name, with each release."""
    fallback_provider: Literal["vllm", "ollama"] = "vllm"
    """The provider whose fallback model is switched."""


class AgenticPlace(Section):
    api_url: str = "https://agenticplace.pythai.net/v1/listings"
    """AgenticPlace's listing route."""
    chain_map_url: str = "https://agenticplace.pythai.net/allchain.html"
    """A directory of chains. Publishing does not need it."""
    api_key_env: Variable | None = None
    """The variable that holds AgenticPlace's key, if it wants one."""


class Bankon(Section):
    ens_parent: str = "bankon.eth"
    """The ENS name to publish under."""
    subname: str = ""
    """The label under that name. Empty means `meta.run_name`."""
    api_url: str = "https://ens.bankon.pythai.net/v1/subname"
    """BANKON's subname route."""
    api_key_env: Variable | None = None
    """The variable that holds BANKON's key, if it wants one."""
    rpc_url_env: Variable = "ETH_RPC_URL"
    """The variable that holds an Ethereum node's address, for reading the name's owner."""
    owner: str | None = None
    """Your Ethereum address. A name that it owns already counts as published."""

    @field_validator("owner")
    @classmethod
    def _is_an_address(cls, owner: str | None) -> str | None:
        if owner is not None:
            check_ethereum_address(owner)
        return owner


class Ollama(Section):
    url: str = Field(default="http://127.0.0.1:11434", pattern=r"^https?://[^\s/]+\S*$")
    """The running Ollama that gets the live release. Unless it is written, `OLLAMA_HOST` counts."""
    model: str = ""
    """Its name there, as `name`, `name:tag` or `owner/name:tag`. Empty means `meta.run_name`."""


class X402(Section):
    network: Literal["algorand", "base", "base-sepolia"] = "algorand"
    """The chain that payments use."""
    asset: str = "USDC"
    """The token that payments use. Only USDC can be charged."""
    receiver_via: Literal["parsec_wallet", "coinbase_facilitator"] = "parsec_wallet"
    """Not used: payments go straight to `pay_to`."""
    price_per_1k_tokens: float = Field(default=0.0002, ge=0)
    """The price of prompt and answer together, in that token."""
    pay_to: str | None = None
    """Your address on that chain. With it, `xtrain serve` charges."""
    facilitator_url: str | None = Field(default=None, pattern=r"^https?://[^\s/]+\S*$")
    """The service that verifies and settles payments."""
    facilitator_key_env: Variable | None = None
    """The variable that holds the facilitator's key, if it wants one."""
    default_max_tokens: int = Field(default=256, ge=1)
    """The longest answer to a paid request that sets no limit of its own."""

    @model_validator(mode="after")
    def _can_be_paid(self) -> Self:
        if self.pay_to is None:
            return self
        check = check_algorand_address if self.network == "algorand" else check_ethereum_address
        try:
            check(self.pay_to)
        except ValueError as error:
            raise ValueError(f"pay_to is no address on {self.network}: {error}") from None
        if not self.facilitator_url:
            raise ValueError("pay_to needs facilitator_url, the service that settles payments")
        if self.asset.upper() != "USDC":
            raise ValueError(f"only USDC can be charged, and asset is {self.asset}")
        if not self.price_per_1k_tokens:
            raise ValueError("price_per_1k_tokens is 0. To serve for free, remove pay_to")
        return self


class Billing(Section):
    x402: X402 = X402()


class Publish(Section):
    enabled: bool = True
    """Off stops remote destinations only: the local release is still made."""
    hf: HuggingFace | None = None
    """Hugging Face as a destination."""
    ollama: Ollama | None = None
    """Ollama as a destination. It needs a GGUF scheme."""
    lighthouse: Lighthouse = Lighthouse()
    mindx: Mindx = Mindx()
    agenticplace: AgenticPlace = AgenticPlace()
    bankon: Bankon = Bankon()
    billing: Billing = Billing()
    timeout_seconds: float = Field(default=30, gt=0, le=3600)
    """How long a destination may stay silent."""
    retry_seconds: tuple[Annotated[NonNegativeFloat, Field(le=3600)], ...] = (2, 8, 30, 60)
    """The pause before each new try at a destination. A longer `Retry-After` goes first."""


ReceiptItem = Literal[
    "rocm_version",
    "gfx_arch",
    "container_digest",
    "all_git_shas",
    "yaml_hash",
    "dataset_cids",
    "eval_report",
    "energy_kwh",
]


class ReceiptSection(Section):
    output: Path = Path("out/receipt.json")
    """Gets a copy of the receipt, relative to the working directory."""
    include: tuple[ReceiptItem, ...] = get_args(ReceiptItem)
    """What to record beside the hashes. What cannot be measured is null, with the reason."""
