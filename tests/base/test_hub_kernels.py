import os
import subprocess
import sys

from tests.stages.publish.stand_in import StandIn

ASK = """
import contextlib, kernels
for name in ("quantization-bitsandbytes", "bitsandbytes-mps"):
    with contextlib.suppress(Exception):
        kernels.get_kernel(f"kernels-community/{name}", version=1)
"""


class EmptyHub(StandIn):
    def answer(self, request):
        return 404, b"", {}


def requests_of(program):
    inherited = {name: value for name, value in os.environ.items() if name != "LOCAL_KERNELS"}
    with EmptyHub() as hub:
        here = {"HF_ENDPOINT": hub.address, "HF_HUB_OFFLINE": "0", "NO_PROXY": "127.0.0.1"}
        subprocess.run([sys.executable, "-c", program], env=inherited | here, check=True)
        return hub.requests


def test_bitsandbytes_kernels_are_not_asked_of_the_hub():
    assert requests_of(ASK)
    assert not requests_of(f"import xtrain_dagster\n{ASK}")
