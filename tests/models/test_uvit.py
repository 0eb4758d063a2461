import pytest
import torch
from official import official_inputs, official_weights

from icfg.models import UViT
from icfg.models.registry import InputShapes
from icfg.models.uvit import attend
from icfg.models.uvit_config import UViTConfig
from icfg.runtime.errors import UserError
from icfg.training.config_files import load_config


def saved(tmp_path, content):
    torch.save(content, tmp_path / "nnet.pth")
    return tmp_path / "nnet.pth"


def parameters(name):
    with torch.device("meta"):
        return sum(
            weight.numel() for weight in load_config(name).model.backbone_config.build(InputShapes()).parameters()
        )


@pytest.mark.parametrize("name", ["coco256_icfg", "coco256_cfg"])
def test_table_4s_network_has_the_official_size(name):
    assert parameters(name) == 44_692_644


@pytest.mark.parametrize(("name", "millions"), [("deep", 58), ("uvit_m", 131), ("uvit_l", 287)])
def test_the_other_sizes_are_those_of_the_u_vit_paper(name, millions):
    assert parameters(f"coco256_{name}") / 1e6 == pytest.approx(millions, abs=1)


@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_official_checkpoint_gives_the_official_codes_output(tmp_path, reference_values, prefix):
    network = UViT.from_official(saved(tmp_path, {prefix + name: value for name, value in official_weights().items()}))
    assert (network.config.heads, network.config.depth, network.shapes.latent) == (2, 4, (4, 8, 8))
    assert network(*official_inputs()).flatten()[::37].tolist() == pytest.approx(reference_values["uvit"], abs=1e-4)


def test_a_file_with_objects_is_refused_without_running_them(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(UserError, match="tensors only"):
        UViT.from_official(saved(tmp_path, {**official_weights(), "extra": Touch()}))
    assert not (tmp_path / "ran").exists()


def test_other_networks_and_broken_files_are_named(tmp_path):
    weights = official_weights()
    with pytest.raises(UserError, match=r"mid_block\.attn\.qkv\.bias"):
        UViT.from_official(saved(tmp_path, {**weights, "mid_block.attn.qkv.bias": torch.zeros(384)}))
    del weights["context_embed.weight"]
    with pytest.raises(UserError, match="not a text-to-image"):
        UViT.from_official(path := saved(tmp_path, weights))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="damaged"):
        UViT.from_official(path)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
def test_half_precision_stays_close_and_ends_in_float32(tmp_path, dtype, tolerance):
    network = UViT.from_official(saved(tmp_path, official_weights()))
    exact = network(*official_inputs())
    with torch.autocast("cpu", dtype):
        half = network(*official_inputs())
    assert half.dtype == torch.float32
    assert 0 < (half - exact).norm() / exact.norm() < tolerance


def test_the_second_order_term_in_fp16_is_within_a_tenth_of_fp32s(tmp_path):
    network, (x, t, c) = UViT.from_official(saved(tmp_path, official_weights())), official_inputs()

    def term():
        e0, e1, em = (network(x, t, beta * c) for beta in (0, 1, 1.1))
        return (-0.1 * e0 + 1.1 * e1 - em) / -0.11

    exact = term()
    with torch.autocast("cpu", torch.float16):
        assert 0 < (term() - exact).norm() < 0.1 * exact.norm()


def test_the_scaled_initialisation_lets_every_frequency_through_the_final_convolution():
    network, x = load_config("demo").model.backbone_config.build(InputShapes(3, 24, 10, 8)), torch.randn(1, 3, 24, 24)
    torch.testing.assert_close(network.final_layer(x) - network.final_layer(0 * x), x)


def test_dropout_acts_only_in_training():
    shapes = InputShapes(channels=2, size=4, text_tokens=3, text_width=8)
    plain, dropping = (UViT(UViTConfig(width=16, depth=2, heads=2, dropout=p), shapes) for p in (0.0, 0.5))
    dropping.load_state_dict(plain.state_dict())
    inputs = torch.randn(2, 2, 4, 4), torch.ones(2), torch.randn(2, 3, 8)
    assert not dropping(*inputs).equal(dropping(*inputs))
    assert dropping.eval()(*inputs).equal(plain.eval()(*inputs))


def test_attention_in_bf16_training_is_torchs():
    q, k, v = torch.randn(3, 2, 2, 9, 16, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(attend(q, k, v).float(), expected, atol=0.03, rtol=0)
