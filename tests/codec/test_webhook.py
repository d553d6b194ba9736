"""Leviath's webhook."""

import hmac
import json

import pytest

import leviath_persistence as lp
from support import FIXTURES

DELIVERY = json.loads((FIXTURES / "api-replies/webhook.json").read_bytes())
BODY, SECRET = DELIVERY["body"], DELIVERY["secret"]
SIGNATURE = DELIVERY["headers"]["x-leviath-signature"]


def test_load_webhook_accepts_recorded_request():
    event = lp.load_webhook(BODY.encode(), SIGNATURE, SECRET)
    assert json.loads(event.model_dump_json()) == json.loads(BODY)
    assert (event.status, event.final_output.content) == (lp.RunStatus.COMPLETE, "Told.")
    assert lp.load_webhook(BODY, SIGNATURE.encode(), lp.Secret(SECRET)) == event
    assert lp.load_webhook(BODY, None, None, allow_unsigned=True) == event


@pytest.mark.parametrize(
    ("body", "signature", "secret"),
    [
        (BODY, None, SECRET),
        (BODY, "", SECRET),
        (BODY, None, None),
        (BODY, SIGNATURE, None),
        (BODY, SIGNATURE, lp.Secret("")),
        (BODY, "sha256=" + hmac.new(b"", BODY.encode(), "sha256").hexdigest(), ""),
        (BODY, None, ""),
        (BODY, SIGNATURE, ""),
        (BODY, SIGNATURE[:-1], SECRET),
        (BODY, SIGNATURE.removeprefix("sha256="), SECRET),
        (BODY, "sha256=é\ud800", SECRET),
        (BODY + "\n", SIGNATURE, SECRET),
        ("not even JSON", SIGNATURE, SECRET),
    ],
    ids=range(13),
)
def test_load_webhook_rejects_missing_or_wrong_signature(body, signature, secret):
    with pytest.raises(lp.InvalidSignature) as caught:
        lp.load_webhook(body, signature, secret)
    assert SECRET not in str(caught.value) and SIGNATURE[7:] not in str(caught.value)


def test_load_webhook_rejects_invalid_body():
    with pytest.raises(lp.InvalidDocument, match="/run_id"):
        lp.load_webhook("{}", None, None, allow_unsigned=True)
    with pytest.raises(lp.InvalidArgument, match="bytes"):
        lp.load_webhook(json.loads(BODY), SIGNATURE, SECRET)


def test_load_webhook_verifies_secret_despite_allow_unsigned():
    with pytest.raises(lp.InvalidSignature):
        lp.load_webhook(BODY, None, SECRET, allow_unsigned=True)
