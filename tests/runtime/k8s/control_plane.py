"""The real etcd, API server, scheduler and controller manager, on loopback."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import urllib3
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.waiting import wait_for
from xtrain_dagster.base.ports import free_port

PROGRAMS = ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl")
# Not those that watch nodes: no kubelet renews a lease here, so they would evict every pod.
CONTROLLERS = (
    "deployment,replicaset,statefulset,job,garbagecollector,serviceaccount,"
    "persistentvolume-binder,resourcequota"
)


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.token, self.port = folder, secrets.token_hex(), free_port()
        self.address, self.certificate = f"https://127.0.0.1:{self.port}", folder / "apiserver.crt"
        self.pool = urllib3.PoolManager(ca_certs=str(self.certificate), retries=False, maxsize=4)
        self.admin = self.kubeconfig(self.token)

    def kubeconfig(self, token):
        server = {"server": self.address, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        path = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        path.write_text(yaml.safe_dump(config))
        return path

    def kubeconfig_of(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.kubeconfig(self.call("POST", path, {"spec": {}})["status"]["token"])

    def kubectl(self, *arguments, check=True, **options):
        command = ["kubectl", f"--cache-dir={self.folder}/cache", *map(str, arguments)]
        environment = os.environ | {"KUBECONFIG": str(self.admin), "NO_PROXY": "127.0.0.1"}
        done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
        assert not (check and done.returncode), done.stderr
        return done

    def call(self, method, path, body=None):
        """None for what is not there."""
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": f"application/{kind}"}
        content = None if body is None else json.dumps(body)
        answer = self.pool.request(method, self.address + path, body=content, headers=headers)
        assert answer.status < 300 or answer.status == 404, answer.data
        return None if answer.status == 404 else answer.json()

    def is_ready(self):
        try:
            return self.certificate.exists() and self.call("GET", "/api/v1/namespaces/default")
        except (urllib3.exceptions.HTTPError, AssertionError):
            return False

    def add_node(self, name, cards=0):
        room = {"cpu": "256", "memory": "2Ti", "pods": "110", "amd.com/gpu": str(cards)}
        taints = [{"key": "amd.com/gpu", "effect": "NoSchedule"}] if cards else []
        status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        node = {"metadata": metadata, "spec": {"taints": taints}, "status": status}
        self.call("POST", "/api/v1/nodes", node)


@contextmanager
def control_plane(folder):
    plane = ControlPlane(folder)
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (folder / "accounts.key").write_bytes(key)
    (folder / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    processes = []
    with ExitStack() as stack:

        def start(program, **flags):
            command = [program, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items())]
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            environment = {"PATH": os.environ["PATH"]}
            process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=environment)
            stack.callback(lambda: (process.kill(), process.wait()))
            processes.append(process)

        start(
            "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=plane.port,
            endpoint_reconciler_type="none",
            cert_dir=folder,
            token_auth_file="tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer=plane.address,
            service_account_key_file="accounts.key",
            service_account_signing_key_file="accounts.key",
            service_cluster_ip_range="10.96.0.0/24",
            disable_admission_plugins="TaintNodesByCondition",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
        )
        wait_for(lambda: plane.is_ready() or any(each.poll() is not None for each in processes))
        assert plane.is_ready(), (folder / "kube-apiserver.log").read_text()[-3000:]
        client = {"kubeconfig": plane.admin, "secure_port": 0, "leader_elect": "false"}
        start("kube-scheduler", **client)
        start(
            "kube-controller-manager",
            **client,
            controllers=CONTROLLERS,
            flex_volume_plugin_dir=folder / "plugins",
            pvclaimbinder_sync_period="1s",
        )
        yield plane
