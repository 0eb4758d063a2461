"""`use_icfg` and `ICFGGuider` on small random pipelines, against diffusers' CFG, plain loops and our own sampler."""

import copy
import inspect
import json
import pickle
import subprocess
import sys
from contextlib import contextmanager

import diffusers
import numpy as np
import pytest
import torch
from diffusers import callbacks
from peft import LoraConfig, get_peft_model_state_dict
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from icfg.diffusion import Guidance
from icfg.experiments.benchmarks.stable_diffusion import save_random_pipeline
from icfg.interop.limits import PIPELINES
from icfg.pipeline import ICFGGuider, Pipeline, use_icfg
from icfg.runtime.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:__array_wrap__:DeprecationWarning")  # From diffusers' schedulers.

SD, XL, MODULAR = "StableDiffusionPipeline", "StableDiffusionXLPipeline", "StableDiffusionXLModularPipeline"
PROMPTS = ["a red bus in the snow!", "two giraffes"]
W, V, M = 2, 4, 1.5  # The second-order term is large, so that a mistake in it shows.
ICFG = Guidance(w=W, v=V, m=M)


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


NOISE, IMAGES = random(2, 4, 8, 8), random(2, 3, 64, 64).sigmoid()


def algorithm_3(predict, v=V):
    e0, e1, em = map(predict, (0, 1, M))
    return e1 + W * (e1 - e0) + v / (M * (1 - M)) * ((1 - M) * e0 + M * e1 - em)


def distance(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def assert_close(actual, expected, unlike=None, tolerance=2e-5):
    """`unlike` is what a likely mistake would give. It shows that the comparison could have failed."""
    assert distance(actual, expected) < tolerance
    assert unlike is None or distance(unlike, expected) > 10 * tolerance


def small_unet(xl=False, **settings):
    if xl:
        added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
        settings |= added | {"projection_class_embeddings_input_dim": 6 * 4 + 16}
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=48 if xl else 32,
        **settings,
    ).eval()


def small_controlnet(unet):
    controlnet = diffusers.ControlNetModel.from_unet(unet, conditioning_embedding_out_channels=(4, 4, 4, 4))
    for weight in controlnet.parameters():
        if not weight.any():  # A new ControlNet has no effect.
            torch.nn.init.normal_(weight, std=0.2)
    return controlnet.eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("diffusers")
    torch.manual_seed(0)
    for prediction in ("epsilon", "v_prediction"):
        save_random_pipeline(root / prediction, 8, 8, prediction)
    return root


@pytest.fixture(scope="module")
def make(folders):
    """Return a function that makes a pipeline of the given class, with networks of its own."""
    base = diffusers.StableDiffusionPipeline.from_pretrained(folders / "epsilon")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1}
    second = CLIPTextModelWithProjection(CLIPTextConfig(**sizes, projection_dim=16)).eval()
    shared = base.components | {"text_encoder_2": second, "tokenizer_2": base.tokenizer}
    ddim = {"clip_sample": False, "timestep_spacing": "trailing"}  # So even a single step starts from pure noise.
    shared["scheduler"] = diffusers.DDIMScheduler.from_config(base.scheduler.config, **ddim)
    unets = {xl: small_unet(xl) for xl in (False, True)}
    networks = {xl: {"unet": unet, "controlnet": small_controlnet(unet)} for xl, unet in unets.items()}

    def make(name=SD, **replaced):
        parts = shared | networks["XL" in name] | {"requires_safety_checker": False}
        modular = "Modular" in name
        accepted = parts if modular else inspect.signature(getattr(diffusers, name)).parameters
        parts = {key: x if "tokenizer" in key else copy.deepcopy(x) for key, x in parts.items() if key in accepted}
        if modular:
            pipeline = diffusers.StableDiffusionXLAutoBlocks().init_pipeline()
            pipeline.update_components(
                **{key: x for key, x in (parts | replaced).items() if key in pipeline.components}
            )
        else:
            pipeline = getattr(diffusers, name)(**parts | replaced)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    return make


def run(pipeline, guidance=None, steps=3, **options):
    """Return the last latents of a seeded call. With `guidance`, the call is made under `use_icfg`."""
    name = type(pipeline).__name__
    given = {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    if "prompt_embeds" not in options:
        given["prompt"] = PROMPTS
    if "Img2Img" in name or "Inpaint" in name:
        given |= {"image": IMAGES, "strength": 0.5, "num_inference_steps": 2 * steps}
    if "Inpaint" in name:
        given["mask_image"] = (IMAGES[:, :1] > 0.3).float()
    if "ControlNet" in name:
        given["control_image" if "image" in given else "image"] = 1 - IMAGES
    if "Modular" in name:
        return pipeline(**given | options, output="latents")
    if guidance is None:
        return pipeline(**given | options).images
    with use_icfg(pipeline, guidance):
        return pipeline(**given | options).images


@torch.no_grad()
def embeddings_at(pipeline, scale):
    """Return the arguments of a call that stand for `PROMPTS` at this scale."""
    states = pipeline.encode_prompt(PROMPTS, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=True)
    pairs = zip(("prompt_embeds", "pooled_prompt_embeds"), states[::2], states[1::2], strict=False)
    return {name: c0 + scale * (c - c0) for name, c, c0 in pairs}


def unguided_step(pipeline, scale, **options):
    """One step of DDIM is affine in the prediction. So Algorithm 3 may be applied to the results of such steps."""
    return run(pipeline, steps=1, guidance_scale=1, **embeddings_at(pipeline, scale), **options)


@torch.no_grad()
def plain_loop(pipeline, steps, guided):
    """Sample from `NOISE`. `guided(evaluation, predict)` combines the predictions that `predict(scale)` gives."""
    c, c0 = pipeline.encode_prompt(PROMPTS, "cpu", 1, True)
    scheduler = pipeline.scheduler
    scheduler.set_timesteps(steps)
    z = NOISE * scheduler.init_noise_sigma
    for evaluation, t in enumerate(scheduler.timesteps):
        x = scheduler.scale_model_input(z, t)
        prediction = guided(evaluation, lambda scale, x=x, t=t: pipeline.unet(x, t, c0 + scale * (c - c0)).sample)
        z = scheduler.step(prediction, t, z).prev_sample
    return z


@contextmanager
def rows_of(network):
    rows = []
    with network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        yield rows


def set_scheduler(pipeline, name, **settings):
    pipeline.scheduler = getattr(diffusers, name).from_config(pipeline.scheduler.config, **settings)


def add_ip_adapter(pipeline):
    width, layers = pipeline.unet.config.cross_attention_dim, {}
    for number, name in enumerate(pipeline.unet.attn_processors):
        if "attn2" in name:
            rows = pipeline.unet.get_submodule(name.removesuffix(".processor")).to_k.out_features
            layers |= {f"{number}.to_{x}_ip.weight": random(rows, width, seed=ord(x)) / 4 for x in "kv"}
    projection = {"proj.weight": random(4 * width, 6), "proj.bias": random(4 * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    pipeline.unet._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])


@pytest.mark.parametrize("name", PIPELINES)
def test_each_pipeline_gives_cfg_at_v_0_and_algorithm_3_above(make, name):
    pipeline = make(name)
    options = {"steps": 2}
    if "guidance_rescale" in inspect.signature(pipeline.__call__).parameters:
        options["guidance_rescale"] = 0.7
    assert_close(run(pipeline, Guidance(w=W), **options), run(pipeline, guidance_scale=W + 1, **options))
    steps = {scale: unguided_step(pipeline, scale) for scale in (0, 1, M)}
    with rows_of(pipeline.unet) as rows:
        assert_close(run(pipeline, ICFG, steps=1), algorithm_3(steps.get), unlike=algorithm_3(steps.get, v=0))
    assert rows == [3 * len(PROMPTS)]


@pytest.mark.parametrize(
    ("prediction", "solver", "guidance"),
    [
        ("epsilon", "pndm", Guidance(w=2, v=15, m=1.3, negative="blurry", second_order_interval=(0.25, 0.75))),
        ("epsilon", "ddim", Guidance(w=2, v=15, m=1.3, space="nouns")),
        ("v_prediction", "pndm", Guidance(w=2, v=15, m=1.3, beta=1.2, interval=(0, 0.5))),
    ],
)
def test_it_gives_the_images_of_our_own_sampler(folders, prediction, solver, guidance):
    theirs = diffusers.StableDiffusionPipeline.from_pretrained(folders / prediction)
    if solver == "ddim":
        set_scheduler(theirs, "DDIMScheduler", clip_sample=False)
    ours = Pipeline.from_pretrained(folders / prediction)
    expected = np.asarray(ours(PROMPTS, steps=4, guidance=guidance, solver=solver, noise=NOISE), int)
    options = {"steps": 4, "latents": NOISE, "output_type": "pil"}
    assert np.abs(np.asarray(run(theirs, guidance, **options), int) - expected).max() <= 1
    assert np.abs(np.asarray(run(theirs, guidance_scale=3, **options), int) - expected).max() > 2


@pytest.mark.parametrize(
    ("scheduler", "settings", "steps"),
    [
        ("EulerDiscreteScheduler", {}, [0, 1, 2, 3]),
        ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}, [0, 1, 2, 3]),
        ("HeunDiscreteScheduler", {}, [0, 0, 1, 1, 2, 2, 3]),
        ("KDPM2DiscreteScheduler", {}, [0, 0, 1, 1, 2, 2, 3]),
        ("PNDMScheduler", {"skip_prk_steps": True}, [0, 1, 1, 2, 3]),
        ("PNDMScheduler", {"skip_prk_steps": False}, [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3]),
    ],
)
def test_intervals_go_by_the_steps_of_a_scheduler_that_is_set_afterwards(make, scheduler, settings, steps):
    pipeline = make()
    use_icfg(pipeline, Guidance(w=W, v=V, m=M, interval=(0, 0.75), second_order_interval=(0.25, 0.5)))
    set_scheduler(pipeline, scheduler, **settings)
    with rows_of(pipeline.unet) as rows:
        actual = run(pipeline, steps=4, latents=NOISE)
    assert rows == [2 * [2, 3, 2, 1][step] for step in steps]

    def guided(evaluation, predict):
        return predict(1) if steps[evaluation] == 3 else algorithm_3(predict, V * (steps[evaluation] == 1))

    assert_close(actual, plain_loop(pipeline, 4, guided))


@pytest.mark.parametrize("name", ["StableDiffusionImg2ImgPipeline", "StableDiffusionXLInpaintPipeline"])
def test_intervals_go_by_the_steps_that_strength_leaves(make, name):
    pipeline = make(name)
    with rows_of(pipeline.unet) as rows:
        run(pipeline, Guidance(w=W, v=V, interval=(0, 0.5)), num_inference_steps=10, strength=0.4)
    assert rows == [6, 6, 2, 2]


@pytest.mark.parametrize(
    ("guidance", "guided", "copies"),
    [
        (Guidance(w=0), lambda e: e(1), 1),
        (Guidance(w=0, beta=1.4), lambda e: e(1.4), 1),
        (Guidance(w=-0.5), lambda e: (e(0) + e(1)) / 2, 2),
        (Guidance(w=2, beta=1.2, away_from=0.5), lambda e: 3 * e(1.2) - 2 * e(0.5), 2),
        (Guidance(w=W, v=V, m=M, beta=0.8), lambda e: algorithm_3(lambda scale: e(0.8 * scale)), 3),
        # Newton's strengths extend the cubic through the scales 0, 1, 2 and 3 to the scale 4.
        (Guidance(w=3, m=2, higher_m=(3,), newton=True), lambda e: -e(0) + 4 * e(1) - 6 * e(2) + 4 * e(3), 4),
    ],
)
def test_each_kind_of_guidance_costs_its_stencil_and_no_more(make, guidance, guided, copies):
    pipeline = make()
    with rows_of(pipeline.unet) as rows:
        actual = run(pipeline, guidance, steps=2, latents=NOISE)
    assert rows == [2 * copies] * 2
    assert_close(actual, plain_loop(pipeline, 2, lambda _, predict: guided(predict)))


def test_the_guidance_scale_of_a_call_is_ignored_with_a_warning(make, capsys):
    pipeline = make()
    use_icfg(pipeline, ICFG)
    expected = run(pipeline)
    assert torch.equal(run(pipeline, guidance_scale=W + 1), expected) and "ignores" not in capsys.readouterr().err
    for scale in (0, 1, 20):
        assert torch.equal(run(pipeline, guidance_scale=scale), expected)
        assert f"ignores guidance_scale={scale}" in capsys.readouterr().err
    positional = pipeline(PROMPTS, 64, 64, 3, None, None, 1.0, latents=NOISE, output_type="latent", return_dict=False)
    assert torch.equal(positional[0], run(pipeline, latents=NOISE))


@pytest.mark.parametrize("v", [V, 1.5])  # At 1.5, the conditional prediction has the weight 0.
def test_rescaling_takes_the_deviation_of_the_conditional_prediction(make, v):
    def rescaled(_, predict):
        guided = algorithm_3(predict, v)
        return guided * (0.3 + 0.7 * predict(1).std((1, 2, 3), keepdim=True) / guided.std((1, 2, 3), keepdim=True))

    pipeline, guidance = make(), Guidance(w=W, v=v, m=M)
    actual = run(pipeline, guidance, latents=NOISE, guidance_rescale=0.7)
    assert_close(actual, plain_loop(pipeline, 3, rescaled), unlike=run(pipeline, guidance, latents=NOISE))


@pytest.mark.parametrize("name", [SD, XL])
def test_a_negative_prompt_may_come_from_either_side_but_not_from_both(make, name):
    pipeline, guidance = make(name), Guidance(w=W, negative="blurry")
    expected = run(pipeline, guidance_scale=W + 1, negative_prompt=["blurry"] * 2)
    assert_close(run(pipeline, guidance), expected, unlike=run(pipeline, Guidance(w=W)))
    assert_close(run(pipeline, Guidance(w=W), negative_prompt=["blurry"] * 2), expected)
    assert_close(run(pipeline, guidance, **embeddings_at(pipeline, 1)), expected)
    assert_close(run(pipeline, guidance, prompt=PROMPTS[0], negative_prompt="blurry"), expected[:1])
    for other in ({"negative_prompt": "dark"}, {"negative_prompt_embeds": random(2, 77, 32)}):
        with pytest.raises(UserError, match=f"{name} was given both negative_prompt"):
            run(pipeline, guidance, **other)


@pytest.mark.parametrize(("name", "space"), [(SD, "nouns"), (XL, "all")])
def test_an_image_does_not_depend_on_its_batch(make, name, space):
    pipeline, guidance, noise = make(name), Guidance(w=W, v=V, m=M, space=space), random(4, 4, 8, 8)
    alone = [run(pipeline, guidance, 1, prompt=PROMPTS[i // 2], latents=noise[i : i + 1]) for i in range(4)]
    assert_close(run(pipeline, guidance, 1, num_images_per_prompt=2, latents=noise), torch.cat(alone))


def test_nouns_are_found_behind_a_textual_inversion_of_several_vectors(folders):
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(folders / "epsilon")
    table = pipeline.text_encoder.get_input_embeddings().weight
    pipeline.load_textual_inversion({"<style>": table[pipeline.tokenizer("very old big").input_ids[1:-1]].detach()})
    guidance = Guidance(w=0, beta=3, space="nouns", words=("bus",))
    expected = run(pipeline, guidance, 1, prompt="a very old big bus")
    assert_close(run(pipeline, guidance, 1, prompt="a <style> bus"), expected)


def test_sdxl_keeps_its_clip_skip_and_its_empty_prompt_and_does_not_extrapolate_sizes(make):
    torch.manual_seed(0)
    deeper = CLIPTextModel(CLIPTextConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=2)).eval()
    pipeline = make(XL, text_encoder=deeper, force_zeros_for_empty_prompt=False)
    cfg = run(pipeline, guidance_scale=W + 1, clip_skip=1)
    assert_close(run(pipeline, Guidance(w=W), clip_skip=1), cfg, unlike=run(pipeline, Guidance(w=W)))

    def step(scale):
        first = {name: states[:1] for name, states in embeddings_at(pipeline, scale).items()}
        size = (64, 64) if scale else (9, 9)
        return run(pipeline, steps=1, guidance_scale=1, original_size=size, target_size=size, **first)

    sizes = {"negative_original_size": (9, 9), "negative_target_size": (9, 9)}
    actual = run(pipeline, ICFG, 1, prompt=PROMPTS[0], **sizes)
    assert_close(actual, algorithm_3(step), unlike=run(pipeline, ICFG, 1, prompt=PROMPTS[0]))
    with pytest.raises(UserError, match=f"{XL} gives the negative sizes"):
        run(pipeline, ICFG, **sizes)


def test_sdxl_may_stop_early_for_a_refiner_unless_there_is_an_interval(make):
    pipeline = make(XL)
    assert_close(run(pipeline, Guidance(w=W), denoising_end=0.5), run(pipeline, guidance_scale=3, denoising_end=0.5))
    with pytest.raises(UserError, match=f"denoising_end, {XL}"):
        run(pipeline, Guidance(interval=(0, 0.5)), denoising_end=0.5)


def test_an_inpainting_unet_and_several_controlnets(make):
    torch.manual_seed(0)
    controlnets = [small_controlnet(small_unet()) for _ in range(2)]
    pipeline = make("StableDiffusionControlNetInpaintPipeline", unet=small_unet(in_channels=9), controlnet=controlnets)
    options = {"control_image": [IMAGES[:1], IMAGES[1:]], "controlnet_conditioning_scale": [1.0, 0.5]}
    with rows_of(controlnets[1].conv_in) as rows:
        actual = run(pipeline, ICFG, 1, **options)
    assert rows == [6]
    assert_close(actual, algorithm_3(lambda scale: unguided_step(pipeline, scale, **options)))


@pytest.mark.parametrize("name", [SD, XL])
def test_an_ip_adapters_embedding_moves_along_the_cone(make, name):
    pipeline, pair = make(name), random(2, 1, 6)
    add_ip_adapter(pipeline)
    masks = {"cross_attention_kwargs": {"ip_adapter_masks": [(IMAGES[:1, :1] > 0.3).float()]}}

    def step(scale, image_scale):
        image = pair[:1] + image_scale * (pair[1:] - pair[:1])
        return unguided_step(pipeline, scale, ip_adapter_image_embeds=[image], **masks)

    actual = run(pipeline, ICFG, 1, ip_adapter_image_embeds=[pair], **masks)
    assert_close(actual, algorithm_3(lambda s: step(s, s)), unlike=algorithm_3(lambda s: step(s, min(s, 1))))


@pytest.mark.parametrize("load_first", [True, False])
def test_a_lora_acts_at_its_scale(make, load_first):
    torch.manual_seed(0)
    donor = make().unet
    donor.add_adapter(LoraConfig(r=2, lora_alpha=2, init_lora_weights=False, target_modules=["to_k", "to_v"]))
    lora = {f"unet.{name}": weight for name, weight in get_peft_model_state_dict(donor).items()}
    pipeline, fused = make(), make()
    fused.load_lora_weights(dict(lora))
    fused.fuse_lora(lora_scale=0.5)
    actions = [lambda: use_icfg(pipeline, ICFG), lambda: pipeline.load_lora_weights(dict(lora))]
    for action in actions[:: -1 if load_first else 1]:
        action()
    expected = plain_loop(fused, 3, lambda _, predict: algorithm_3(predict))
    actual = run(pipeline, latents=NOISE, cross_attention_kwargs={"scale": 0.5})
    assert_close(actual, expected, unlike=run(pipeline, latents=NOISE))


def test_a_callback_gets_the_real_pipeline_and_may_change_tensors_or_interrupt(make):
    pipeline, seen = make(), []
    unet = pipeline.unet

    def callback(given, step, t, tensors):
        seen.append(given is pipeline and given.unet is unet)
        given._interrupt = step == 1
        return {"latents": tensors["latents"] * 0.9, "prompt_embeds": tensors["prompt_embeds"][[0, 1, 3, 2]]}

    options = {"callback_on_step_end": callback, "callback_on_step_end_tensor_inputs": ["latents", "prompt_embeds"]}
    actual = run(pipeline, Guidance(w=W), **options)
    assert seen == [True, True]
    assert_close(actual, run(pipeline, guidance_scale=W + 1, **options), unlike=run(pipeline, Guidance(w=W)))


@pytest.mark.parametrize(
    ("name", "cutoff"),
    [
        (SD, callbacks.SDCFGCutoffCallback),
        (XL, callbacks.SDXLCFGCutoffCallback),
        ("StableDiffusionXLControlNetPipeline", callbacks.SDXLControlnetCFGCutoffCallback),
    ],
)
def test_a_cutoff_callback_ends_all_guidance(make, name, cutoff):
    pipeline, one = make(name), {"prompt": PROMPTS[0]} | ({"image": IMAGES[:1]} if "ControlNet" in name else {})
    with rows_of(pipeline.unet) as rows:
        actual = run(pipeline, ICFG, callback_on_step_end=cutoff(cutoff_step_ratio=0.4), **one)
    assert rows == [3, 3, 1]
    assert_close(actual, run(pipeline, Guidance(w=W, v=V, m=M, interval=(0, 0.5)), **one))


def test_half_precision_serves_only_what_survives_its_rounding(make):
    pipeline, guidance = make(), Guidance(w=2, v=0.25)
    exact = run(pipeline, guidance, 1, latents=NOISE)
    pipeline.to(torch.float16)
    outputs = []
    pipeline.unet.register_forward_hook(lambda _, inputs, output: outputs.append(output[0]))
    step = pipeline.scheduler.step
    pipeline.scheduler.step = lambda prediction, *args, **kwargs: (
        outputs.append(prediction) or step(prediction, *args, **kwargs)
    )
    assert_close(run(pipeline, guidance, 1, latents=NOISE.half()), exact, tolerance=1e-2)
    e0, e1, em = outputs[0].double().chunk(3)
    rounded_once = (e1 + 2 * (e1 - e0) + 0.25 / (1.1 * -0.1) * (-0.1 * e0 + 1.1 * e1 - em)).half()
    assert outputs[1].dtype == torch.float16 and (outputs[1] == rounded_once).float().mean() > 0.98

    with pytest.raises(UserError, match=f"{SD} runs in fp16.* 75 times"):
        run(pipeline, Guidance(w=2, strict=True))
    pipeline.to(torch.bfloat16)
    assert_close(run(pipeline, Guidance(w=2), 1), run(pipeline, steps=1, guidance_scale=3), tolerance=3e-2)
    with pytest.raises(UserError, match=f"{SD} runs in bf16"):
        run(pipeline, guidance)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(UserError, match=f"{SD} runs in bf16"):
        run(make(), guidance)


@pytest.mark.parametrize("offload", ["model", "group"])
def test_offloading_hooks_keep_working(make, offload):
    pipeline = make()
    expected = run(pipeline, ICFG, 1)
    use_icfg(pipeline, ICFG)
    if offload == "model":
        pipeline.enable_model_cpu_offload(device="cpu")
    else:
        pipeline.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    for _ in range(2):  # The pipeline sets its hooks anew after each call.
        assert torch.equal(run(pipeline, steps=1), expected)
        assert hasattr(pipeline.unet, "_hf_hook") or hasattr(pipeline.unet.conv_in, "_diffusers_hook")


def test_a_unet_may_be_compiled_afterwards_as_one_graph(make):
    pipeline, graphs = make(), []
    use_icfg(pipeline, ICFG)
    expected = run(pipeline, steps=2)
    pipeline.unet = torch.compile(pipeline.unet, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_close(run(pipeline, steps=2), expected)
    assert len(graphs) == 1


def test_it_replaces_itself_and_is_undone_exactly_even_after_an_exception(make):
    pipeline = make()
    before, guided, config = run(pipeline), run(pipeline, ICFG), dict(pipeline.config)
    use_icfg(pipeline, Guidance(w=5))
    use_icfg(pipeline, ICFG)
    assert isinstance(pipeline, diffusers.StableDiffusionPipeline) and torch.equal(run(pipeline), guided)
    with pytest.raises(ZeroDivisionError):
        run(pipeline, Guidance(w=1, interval=(0, 0.5)), callback_on_step_end=lambda *_: 1 / 0)
    with use_icfg(pipeline, None):
        assert torch.equal(run(pipeline), before)
    assert torch.equal(run(pipeline), guided)
    use_icfg(pipeline, None)
    assert type(pipeline) is diffusers.StableDiffusionPipeline and dict(pipeline.config) == config
    assert torch.equal(run(pipeline), before) and not torch.equal(before, guided)


def test_the_guidance_belongs_to_one_pipeline_and_its_copies(make, tmp_path):
    pipeline = make()
    before = run(pipeline, steps=1)
    use_icfg(pipeline, ICFG)
    others = [kind.from_pipe(pipeline) for kind in (diffusers.StableDiffusionPipeline, type(pipeline))]

    def callback(*_):
        assert all(other.unet is pipeline.unet and torch.equal(run(other, steps=1), before) for other in others)
        return {}

    guided = run(pipeline, steps=1, callback_on_step_end=callback)
    assert torch.equal(run(pickle.loads(pickle.dumps(pipeline)), steps=1), guided)
    assert type(diffusers.AutoPipelineForImage2Image.from_pipe(pipeline)) is diffusers.StableDiffusionImg2ImgPipeline
    pipeline.save_pretrained(tmp_path)
    index = (tmp_path / "model_index.json").read_text()
    assert json.loads(index)["_class_name"] == SD and "icfg" not in index
    assert torch.equal(run(diffusers.DiffusionPipeline.from_pretrained(tmp_path), steps=1), before)


@pytest.mark.parametrize(
    "name",
    [
        "FluxPipeline",
        "StableDiffusion3Pipeline",
        "StableDiffusionPAGPipeline",
        "StableDiffusionInstructPix2PixPipeline",
        "LatentConsistencyModelPipeline",
        "StableDiffusionXLModularPipeline",
    ],
)
def test_other_pipelines_are_refused_by_name(name):
    with pytest.raises(UserError, match=f"cannot serve {name}"):
        use_icfg(object.__new__(getattr(diffusers, name)), ICFG)


def test_other_things_are_refused_by_name(make):
    namesake = type(SD, (diffusers.StableDiffusionPipeline,), {})
    for thing, name in ((None, "NoneType"), ("sd15", "str"), (object.__new__(namesake), SD)):
        with pytest.raises(UserError, match=f"cannot serve {name}"):
            use_icfg(thing, ICFG)
    for pipeline, guidance, message in (
        (make(), 7.5, "takes a Guidance or None, not float"),
        (make(), Guidance(earlier_step=10), f"earlier_step .* {SD}"),
        (make(XL), Guidance(space="nouns"), f"{XL} cannot use .* nouns"),
        (make(unet=small_unet(time_cond_proj_dim=4)), ICFG, f"{SD}: its U-Net has guidance distilled"),
    ):
        original = type(pipeline)
        with pytest.raises(UserError, match=message):
            use_icfg(pipeline, guidance)
        assert type(pipeline) is original


def test_calls_that_cannot_be_served_are_refused_by_name(make):
    def change_scale(pipeline, *_):
        pipeline._guidance_scale = 9
        return {}

    swap = {
        "callback_on_step_end": lambda *given: {"prompt_embeds": given[-1]["prompt_embeds"][[0, 1, 3, 2]]},
        "callback_on_step_end_tensor_inputs": ["prompt_embeds"],
    }
    pipeline = make()
    for guidance, options, message in (
        (Guidance(space="nouns"), swap, f"changed the prompt_embeds of {SD}"),
        (ICFG, {"callback_on_step_end": change_scale}, f"changed the guidance scale of {SD}"),
        (ICFG, {"cross_attention_kwargs": {"gligen": {}}}, f"{SD} with .*gligen"),
        (Guidance(space="nouns"), embeddings_at(pipeline, 1), f"{SD} needs prompt"),
    ):
        with pytest.raises(UserError, match=message):
            run(pipeline, guidance, **options)
    with pytest.raises(UserError, match="StableDiffusionControlNetPipeline with guess_mode"):
        run(make("StableDiffusionControlNetPipeline"), ICFG, guess_mode=True)
    use_icfg(pipeline, ICFG)
    pipeline.unet = small_unet(time_cond_proj_dim=4)
    with pytest.raises(UserError, match="distilled"):
        run(pipeline)


def test_importing_use_icfg_does_not_import_diffusers():
    code = "import sys; from icfg.pipeline import use_icfg; sys.exit('diffusers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def run_modular(pipeline, guider, **options):
    pipeline.update_components(guider=guider)
    return run(pipeline, **{"height": 64, "width": 64} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"negative_prompt": ["blurry", "dark"], "negative_original_size": (9, 9), "negative_target_size": (9, 9)},
        {"image": IMAGES, "strength": 0.7},
        {"image": IMAGES, "mask_image": (IMAGES[:, :1] > 0.3).float(), "strength": 0.7},
        {"control_image": IMAGES, "guess_mode": True},
    ],
    ids=["text", "img2img", "inpainting", "guess mode"],
)
def test_the_guider_is_diffusers_cfg_at_v_0(make, options):
    pipeline = make(MODULAR)
    expected = run_modular(pipeline, diffusers.ClassifierFreeGuidance(W + 1, guidance_rescale=0.7), **options)
    assert_close(run_modular(pipeline, ICFGGuider(Guidance(w=W), guidance_rescale=0.7), **options), expected)


@pytest.mark.parametrize("name", [XL, "StableDiffusionXLControlNetPipeline"])
def test_the_guider_is_algorithm_3_and_agrees_with_use_icfg(make, name):
    modular, ordinary = make(MODULAR), make(name)
    control = {"control_image": 1 - IMAGES} if "ControlNet" in name else {}
    expected = algorithm_3(lambda scale: unguided_step(ordinary, scale))
    assert_close(run_modular(modular, ICFGGuider(ICFG), steps=1, **control), expected)

    guidance = Guidance(w=W, v=V, m=M, interval=(0, 0.75), second_order_interval=(0.25, 0.5))
    guider, expected = ICFGGuider(guidance), run(ordinary, guidance, 4)
    for _ in range(2):  # The first call ends without guidance, and the second still needs the negative prompt.
        with rows_of(modular.unet) as rows:
            assert_close(run_modular(modular, guider, steps=4, **control), expected)
        assert rows == [2] * (2 + 3 + 2 + 1)


def test_the_guider_moves_an_ip_adapters_embedding_as_use_icfg_does(make):
    modular, ordinary, pair = make(MODULAR), make(XL), random(2, 1, 6)
    for pipeline in (modular, ordinary):
        add_ip_adapter(pipeline)
    images = {"ip_adapter_embeds": [pair[1:]], "negative_ip_adapter_embeds": [pair[:1]]}
    expected = run(ordinary, ICFG, 1, prompt=PROMPTS[0], ip_adapter_image_embeds=[pair])
    assert_close(run_modular(modular, ICFGGuider(ICFG), steps=1, prompt=PROMPTS[0], **images), expected)


def test_the_guider_survives_saving(tmp_path):
    guidance = Guidance(w=2, higher_m=(2.0,), higher_v=(0.1,), interval=(0.1, 0.9))
    ICFGGuider(guidance, 0.5).save_pretrained(tmp_path)
    loaded = ICFGGuider.from_pretrained(tmp_path)
    assert (loaded.guidance, loaded.guidance_rescale) == (guidance, 0.5) and "ICFGGuider" in repr(loaded)
    assert loaded.new(guidance=ICFG).guidance == ICFG


def test_the_guider_refuses_by_name(make):
    for guidance in (Guidance(negative="blurry"), Guidance(space="nouns")):
        with pytest.raises(UserError, match=f"{MODULAR} never sees the text"):
            ICFGGuider(guidance)
    heun = diffusers.HeunDiscreteScheduler()
    for pipeline, guidance, message in (
        (make(MODULAR), Guidance(earlier_step=10), f"earlier_step .* {MODULAR}"),
        (make(MODULAR, scheduler=heun), Guidance(interval=(0, 0.5)), f"{MODULAR} makes more evaluations"),
        (make(MODULAR, unet=small_unet(True, time_cond_proj_dim=4)), ICFG, f"{MODULAR}: its U-Net has guidance"),
        (make(MODULAR).to(torch.bfloat16), ICFG, f"{MODULAR} runs in bf16"),
    ):
        with pytest.raises(UserError, match=message):
            run_modular(pipeline, ICFGGuider(guidance), steps=2)

    guider = ICFGGuider(ICFG)  # The loops of other models make these two calls, with inputs of other names.
    guider.prepare_inputs({"encoder_hidden_states": (NOISE, NOISE)})
    with pytest.raises(UserError, match="cannot serve the pipeline of SD3Transformer2DModel"):
        guider.prepare_models(object.__new__(diffusers.SD3Transformer2DModel))
