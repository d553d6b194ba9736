"""Signature verification and parsing of Leviath's webhook requests."""

import hmac

from pydantic import SecretStr

from leviath_persistence.codec.load import Document
from leviath_persistence.errors import InvalidArgument, InvalidSignature
from leviath_persistence.models.generated import WebhookEvent

_WEBHOOK = Document[WebhookEvent]("the webhook", WebhookEvent)


def _to_bytes(value: bytes | str) -> bytes:
    return value.encode(errors="surrogatepass") if isinstance(value, str) else value


def load_webhook(
    body: bytes | str,
    signature: bytes | str | None,
    secret: bytes | str | SecretStr | None,
    *,
    allow_unsigned: bool = False,
) -> WebhookEvent:
    """Verify `signature`, the `X-Leviath-Signature` header, and parse the request `body`.

    `body` must be the unmodified request body. `allow_unsigned` accepts any request when `secret`
    is empty. Raises `InvalidSignature` if verification fails or `secret` is empty, and
    `InvalidDocument` if `body` does not match the schema.
    """
    if not isinstance(body, (bytes, bytearray, str)):
        raise InvalidArgument(f"body: expected the request's bytes, got {type(body).__name__}")
    key = secret.get_secret_value() if isinstance(secret, SecretStr) else secret
    if key:
        expected = "sha256=" + hmac.new(_to_bytes(key), _to_bytes(body), "sha256").hexdigest()
        if not isinstance(signature, (bytes, str)) or not signature:
            raise InvalidSignature("signature is missing; expected the X-Leviath-Signature header")
        if not hmac.compare_digest(_to_bytes(signature), expected.encode()):
            raise InvalidSignature("signature does not match the HMAC-SHA256 of body with secret")
    elif not allow_unsigned:
        raise InvalidSignature(
            "secret is empty; expected the run's callback_secret, or allow_unsigned=True"
        )
    return _WEBHOOK.load(body)
