import shutil

import numpy as np
import open_clip
import pytest
import safetensors.torch
import torch
from diffusers import AutoencoderKL
from PIL import Image

from icfg.models.autoencoder import draw_latents, load_autoencoder
from icfg.models.config import OpenClipModel
from icfg.models.images import bicubic_8_bit
from icfg.models.tokenizer import ClipTokenized
from icfg.runtime.errors import UserError

START, END = 49406, 49407
IMAGE = np.random.default_rng(0).integers(60, 200, size=(16, 16, 3), dtype=np.uint8)
BATCH = torch.tensor(IMAGE).permute(2, 0, 1)[None]


def test_padding_is_the_end_token_and_a_zero_token_survives():
    assert ClipTokenized().token_batch(["", "a !\N{EURO SIGN}"], 77)[0].tolist() == [START] + [END] * 76
    theirs = open_clip.tokenize(["a !\N{EURO SIGN}"])[0].tolist()
    length = theirs.index(END)
    assert 0 in theirs[:length]
    assert ClipTokenized().token_batch(["a !\N{EURO SIGN}"], 77)[0].tolist() == theirs[:length] + [END] * (77 - length)


def test_truncation_keeps_the_end_token_and_typed_markers_stay_text():
    assert torch.equal(ClipTokenized().token_batch(["word " * 100], 77), open_clip.tokenize(["word " * 100]))
    assert ClipTokenized().token_batch(["<END_OF_TEXT> a <end_of_text> cat"], 77)[0].tolist().index(END) > 10


def test_the_towers_agree_with_open_clips_own_pipeline(tiny_encoders):
    model, _, preprocess = open_clip.create_model_and_transforms(f"local-dir:{tiny_encoders['clip']}")
    captions = ["a cat", "two dogs on a very long leash!"]
    ours = OpenClipModel(tiny_encoders["clip"]).load_text_tower().embed(captions)
    torch.testing.assert_close(ours, model.eval().encode_text(open_clip.tokenize(captions), normalize=True))
    theirs = model.encode_image(preprocess(Image.fromarray(IMAGE))[None], normalize=True)
    torch.testing.assert_close(OpenClipModel(tiny_encoders["clip"]).load_image_tower().embed(BATCH), theirs)


@pytest.mark.parametrize("quick_gelu", [True, False])
def test_text_states_and_embeddings_of_any_length_are_open_clips(tiny_encoders, tmp_path, quick_gelu):
    config = shutil.copytree(tiny_encoders["clip"], tmp_path / "clip") / "open_clip_config.json"
    config.write_text(config.read_text().replace("true", str(quick_gelu).lower()))
    ours, theirs = (
        OpenClipModel(str(config.parent)).load_text_tower(),
        open_clip.create_model(f"local-dir:{config.parent}").eval(),
    )
    captions = ["a cat " * count for count in np.random.default_rng(0).integers(45, size=70)]
    torch.testing.assert_close(ours.embed(captions), theirs.encode_text(open_clip.tokenize(captions), normalize=True))
    tokens = ClipTokenized().token_batch(captions[:4], 77)
    states = theirs.token_embedding(tokens) + theirs.positional_embedding
    torch.testing.assert_close(ours(tokens), theirs.ln_final(theirs.transformer(states, attn_mask=theirs.attn_mask)))


@pytest.mark.parametrize("side", [24, 224, 256, 512])
def test_resizing_is_pillows_to_the_bit(side):
    image = np.random.default_rng(side).integers(256, size=(side, side, 3), dtype=np.uint8)
    ours = bicubic_8_bit(torch.tensor(image).permute(2, 0, 1)[None], 224)[0].permute(1, 2, 0)
    np.testing.assert_array_equal(ours, Image.fromarray(image).resize((224, 224), Image.Resampling.BICUBIC))


def test_latents_are_drawn_as_diffusers_draws_them(tiny_encoders):
    posterior = AutoencoderKL.from_pretrained(tiny_encoders["autoencoder"]).encode(BATCH / 127.5 - 1).latent_dist
    noise = torch.randn(posterior.mean.shape, generator=torch.Generator().manual_seed(0))
    ours = draw_latents(load_autoencoder(tiny_encoders["autoencoder"]).encode(BATCH), noise)
    torch.testing.assert_close(ours, posterior.mean + posterior.std * noise, atol=1e-4, rtol=0)


def test_a_fingerprint_follows_the_weights_and_the_activation_not_the_folder(tiny_encoders, tmp_path):
    moved = shutil.copytree(tiny_encoders["clip"], tmp_path / "moved")
    original = OpenClipModel(tiny_encoders["clip"]).load_text_tower().fingerprint
    assert OpenClipModel(str(moved)).load_text_tower().fingerprint == original
    config = moved / "open_clip_config.json"
    config.write_text(config.read_text().replace('"quick_gelu": true', '"quick_gelu": false'))
    assert OpenClipModel(str(moved)).load_text_tower().fingerprint != original


def test_bin_only_clip_error_has_working_conversion(tiny_encoders, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny_encoders["clip"], tmp_path / "clip"))
    weights_path = tmp_path / "clip/open_clip_model.safetensors"
    torch.save(safetensors.torch.load_file(weights_path), "open_clip_pytorch_model.bin")
    weights_path.unlink()
    with pytest.raises(UserError, match=r"does not unpickle open_clip_pytorch_model\.bin") as refusal:
        OpenClipModel(".").load_text_tower()
    exec(str(refusal.value).rpartition(", run ")[2])
    expected = OpenClipModel(tiny_encoders["clip"]).load_text_tower().fingerprint
    assert OpenClipModel(".").load_text_tower().fingerprint == expected


def test_a_wrong_folder_is_named(tiny_encoders):
    with pytest.raises(UserError, match=r"has no open_clip_config\.json"):
        OpenClipModel(tiny_encoders["autoencoder"]).load_text_tower()
    with pytest.raises(UserError, match="/no/such/folder is not a folder"):
        load_autoencoder("/no/such/folder")
