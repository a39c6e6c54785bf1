"""The `openai` client, set to send to one URL what the recipe names and nothing else."""

import json
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from xtrain_dagster.base.ports import is_this_machine
from xtrain_dagster.base.redaction import text_without_secrets
from xtrain_dagster.base.retrying import wait_asked
from xtrain_dagster.recipe.teacher import AskedModel
from xtrain_dagster.stages.asking.chat_bodies import Body
from xtrain_dagster.stages.asking.completions import BAD_GATEWAY, EndpointError, error_text

CONNECT_SECONDS = 10


class _PlainClient(openai.OpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """Without those that OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and their like would add."""
        kind = "application/json"
        return {"Accept": kind, "Content-Type": kind, "User-Agent": self.user_agent}


def _read_whole(response: httpx2.Response) -> None:
    """The client does not tell a reply that broke off from one that was never written."""
    if not response.is_success:
        return
    try:
        response.read()
    except (httpx2.NetworkError, httpx2.ProtocolError, httpx2.DecodingError):
        raise EndpointError(BAD_GATEWAY, "its reply broke off", may_be_charged=True) from None


class Connection:
    def __init__(self, spec: AskedModel, key: str | None, timeout_seconds: float) -> None:
        url, self._key = urlsplit(spec.url or ""), key
        timeout = httpx2.Timeout(timeout_seconds, connect=min(CONNECT_SECONDS, timeout_seconds))
        most = spec.concurrency
        limits = httpx2.Limits(max_connections=most, max_keepalive_connections=most)
        # Rows for a server on this machine must not go by way of a proxy.
        direct = (
            httpx2.HTTPTransport(limits=limits) if is_this_machine(url.hostname or "") else None
        )
        self._client = _PlainClient(
            base_url=url._replace(query="").geturl(),
            default_query=dict(parse_qsl(url.query)),
            api_key="unused",  # Or it would read OPENAI_API_KEY. Each request has its own header.
            max_retries=0,
            timeout=timeout,
            http_client=httpx2.Client(
                limits=limits,
                transport=direct,
                follow_redirects=False,
                event_hooks={"response": [_read_whole]},
            ),
        )

    def post(self, body: Body) -> bytes:
        """Raises EndpointError, or the client's own where no answer came."""
        authorization = f"Bearer {self._key}" if self._key else openai.omit
        try:
            return self._client.post(
                "/chat/completions",
                cast_to=httpx2.Response,
                content=json.dumps(body).encode(),
                options={"headers": {"Authorization": authorization}},
            ).content
        except openai.APIStatusError as error:
            said = error_text(error.body or error.response.reason_phrase)
            raise EndpointError(error.status_code, said, wait_asked(error)) from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, EndpointError):
                raise error.__cause__ from None
            raise

    def shown(self, text: str) -> str:
        """A server's words for a message. Some repeat the key that they were given."""
        return f"{' '.join(text_without_secrets(text, [self._key or '']).split()):.400}".rstrip(".")

    def close(self) -> None:
        self._client.close()
