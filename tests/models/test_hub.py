from pathlib import Path

import pytest
from huggingface_hub import close_session, constants

from icfg.models.autoencoder import load_autoencoder
from icfg.models.config import OpenClipModel
from icfg.runtime.errors import UserError


@pytest.fixture
def published(hub, tiny_encoders):
    hub.models |= {"someone/vae": Path(tiny_encoders["autoencoder"]), "someone/clip": Path(tiny_encoders["clip"])}
    return hub


def load_all():
    encoders = (
        load_autoencoder("someone/vae"),
        OpenClipModel("someone/clip").load_text_tower(),
        OpenClipModel("someone/clip").load_image_tower(),
    )
    return [encoder.fingerprint for encoder in encoders]


def test_cached_models_load_without_a_request(published):
    downloaded = load_all()
    assert published.requests
    published.requests.clear()
    assert load_all() == downloaded and not published.requests


def test_behind_a_refusing_proxy_cached_models_load_and_others_get_one_line(published, server, monkeypatch):
    downloaded = load_all()
    server.answer = lambda path: (403, {}, b"")
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace("http:", "https:")
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for name, value in {"https_proxy": server.url, "no_proxy": "", "NO_PROXY": ""}.items():
        monkeypatch.setenv(name, value)
    close_session()
    assert load_all() == downloaded
    with pytest.raises(UserError, match=r"not in the cache and could not be downloaded \(ProxyError"):
        load_autoencoder("someone/other")


def test_each_reason_for_a_missing_model_gets_its_own_remedy(published):
    published.gated.add("someone/gated")
    with pytest.raises(UserError, match=r"gated model; accept its terms at https://huggingface.co/someone/gated"):
        load_autoencoder("someone/gated/vae")
    with pytest.raises(UserError, match=r"someone/vae has no open_clip_.*name a model in open_clip's format"):
        OpenClipModel("someone/vae").load_text_tower()
    with pytest.raises(UserError, match="shows no model of that name"):
        OpenClipModel("someone/mistyped").load_text_tower()
