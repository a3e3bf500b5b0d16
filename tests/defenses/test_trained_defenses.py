"""Defenses that are fitted or that train the network, chains of defenses, and training around a given model."""

import json
from pathlib import Path

import foolbox
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn
from toys import CPU, DEVICES, Function, defended, noise, sealed, small_cnn, write_folders
from typer.testing import CliRunner

import robustbench_clo as clo
from robustbench_clo.cli import app
from robustbench_clo.defenses.shared.saliency import inpaint
from robustbench_clo.models.identity import weights_digest
from robustbench_clo.plugins.chains import Chain
from robustbench_clo.runtime.engine import Engine
from robustbench_clo.training import schedule
from robustbench_clo.training.adversary import adversary_view

FACTORY = "from toys import small_cnn\ndef build():\n    return small_cnn()\n"


@pytest.fixture(autouse=True)
def _no_plot(monkeypatch):
    monkeypatch.setattr("robustbench_clo.training.folders.history_figure", lambda history, checks: b"")


def soft(count, side=12, seed=0):
    return (F.interpolate(noise(count, 3, seed).float(), side, mode="bilinear")).round().byte()


def adversary_of(spec, size=(12, 12), classes=4):
    torch.manual_seed(0)
    return Chain.load(spec).links[0].instance.adversary(size, classes)


def test_inpainting_reads_nothing_in_a_hole_and_stays_within_the_colours_around_it():
    images, holes = noise(3, 11) / 255 / 2 + 0.25, noise(3, 11, 1)[:, :1] > 128
    holes[0], holes[1, :, 2:9, 2:9] = True, True
    filled = inpaint(torch.where(holes, 1.0, images), holes)
    assert torch.equal(filled, inpaint(torch.where(holes, 0.0, images), holes))
    assert torch.equal(filled * ~holes, images * ~holes)
    assert 0.25 <= filled.min() <= filled.max() <= 0.75


def test_saliency_is_guided_backpropagation():
    torch.manual_seed(0)
    first, last, images = nn.Linear(48, 9), nn.Linear(9, 3), noise(5, 4) / 255
    network = nn.Sequential(nn.Flatten(), first, Function(F.relu), last)
    logits, found = defended("watermarking", network, (4, 4)).saliency(images)
    upstream = (last.weight[logits.argmax(1)] - last.weight.mean(0)).clamp(min=0) * (first(images.flatten(1)) > 0)
    assert torch.allclose(found, (upstream @ first.weight).view(5, 3, 4, 4).abs().sum(1, keepdim=True), atol=1e-6)


def test_watermarkings_morphology_is_scipys():
    saliency = torch.rand(1, 1, 24, 24, generator=torch.Generator().manual_seed(0)) ** 8
    saliency[..., 5:11, 14:20] += noise(1, 6)[:, :1] / 255
    square, salient = np.ones((3, 3)), (saliency > 5 * saliency.mean())[0, 0].numpy()
    closed = ndimage.binary_erosion(ndimage.binary_dilation(salient, square), square, border_value=1)
    expected = ndimage.binary_dilation(ndimage.binary_erosion(closed, square, border_value=1), square, 2)
    assert 0 < expected.mean() < 0.9
    assert np.array_equal(
        defended("watermarking", nn.Identity(), (24, 24)).suspects(None, saliency, None)[0, 0], expected
    )


def gullible():
    """The label is the strongest channel, but a white 3×3 square anywhere makes it 3."""

    def scores(images):
        white = F.avg_pool2d(images.mean(1), 3, 1).amax((1, 2))
        return torch.cat([images.mean((2, 3)), 50 * F.relu(white - 0.8)[:, None]], 1)

    labels, images = torch.arange(12) % 3, noise(12, 16) // 8
    images[torch.arange(12), labels] += 120
    return Function(scores), images, labels


@pytest.mark.parametrize("spec", ["watermarking", "jujutsu:5x5"])
def test_a_patch_is_found_and_removed_and_gradients_pass_it(spec):
    network, images, labels = gullible()
    model = defended(spec, network, (16, 16))
    if spec != "watermarking":
        model.hold_out(images, labels)
    patched = images / 255
    patched[::2, :, 9:12, 4:7] = 1
    assert network(patched).argmax(1)[::2].tolist() == [3] * 6
    assert torch.equal(model(patched).argmax(1), labels)
    assert torch.equal(model(patched)[1::2], network(patched)[1::2])
    scores = model(patched.requires_grad_())
    assert torch.allclose(scores, model(patched.detach()))
    assert torch.autograd.grad(scores[:, 0].sum(), patched)[0][::2, 0, 9:12, 4:7].all()


def test_saliency_needs_gradients_and_takes_them_from_behind_a_vote(cnn, data):
    with pytest.raises(clo.CloBenchError, match="the model gives none"):
        clo.evaluate(sealed(cnn), data, defense="watermarking", queries=1)
    report = clo.evaluate(cnn, data, defense=["watermarking", "volumizer:2"], budget="3x3", queries=8, limit=4)
    assert (report.rows[0].certified_acc, report.rows[0].defense) == (None, "watermarking + volumizer:2")


def test_the_denoiser_removes_stray_pixels_and_leaves_the_rest_and_the_network_alone(cnn):
    config = clo.train(cnn, (soft(200), torch.arange(200) % 4), "fitted", defense="denoiser:steps=250")
    model = clo.load_model(cnn, "fitted")
    selection, network = model.network
    assert (weights_digest(network), config.history, config.settings["steps"]) == (weights_digest(cnn), [], 0)
    clean = soft(40, seed=1) / 255
    attacked = clean.clone()
    attacked[:, :, 5, 6] = (clean[:, :, 5, 6] < 0.5).float()
    assert (selection(attacked) - clean).abs().sum() < (attacked - clean).abs().sum() / 2
    assert (selection(attacked) == attacked).float().mean() > 0.9


@pytest.mark.parametrize("spec", ["denoiser", "jujutsu", "vax-a-net", "adversarial"])
def test_an_untrained_defense_is_refused(spec, cnn, data):
    with pytest.raises(clo.CloBenchError, match="must be trained first"):
        clo.evaluate(cnn, data, defense=["median", spec])


@pytest.mark.parametrize(("spec", "most"), [("adversarial:3", 3), ("adversarial:3x3", 9), ("vax-a-net:3x3", 9)])
def test_an_adversary_edits_half_a_batch_within_its_budget(spec, most, cnn, data):
    images, before = data[0] / 255, weights_digest(cnn)
    with adversary_view(Engine(cnn.train(), CPU, 64)) as view:
        attacked = adversary_of(spec)(view, images, data[1])
    changed = (attacked != images).any(1).sum((1, 2))
    assert (int((changed > 0).sum()), int(changed.max())) == (12, most)
    assert (weights_digest(cnn), cnn.training, cnn[0].weight.grad) == (before, True, None)
    if "vax" not in spec:
        assert F.cross_entropy(cnn.eval()(attacked), data[1]) > 1.3 * F.cross_entropy(cnn(images), data[1])


def test_the_generator_learns_patches_for_its_targets():
    network, generator = Function(lambda images: 200 * images.mean((2, 3))), adversary_of("vax-a-net:3x3", classes=3)
    optimizer, images = torch.optim.Adam(generator.parameters(), 1e-3), torch.full((64, 3, 12, 12), 0.5)
    with adversary_view(Engine(network, CPU, 64)) as view:
        for _ in range(40):
            optimizer.zero_grad()
            patched = generator(view, images, None)
            optimizer.step()
    confidence, classes = network(patched[(patched != 0.5).flatten(1).any(1)]).softmax(1).max(1)
    assert (confidence.mean() > 0.9, len(classes.unique())) == (True, 3)


def test_adversarial_training_gives_up_a_feature_that_one_pixel_can_flip():
    """One pixel tells the class loudly, and the whole image's brightness quietly."""
    labels = torch.arange(200) % 2
    images = noise(200, 6) // 8 + (100 + 20 * labels).byte().view(-1, 1, 1, 1)
    images[:, :, 2, 2] = 255 * labels[:, None]
    network = nn.Sequential(Function(lambda images: images - 0.5), nn.Flatten(), nn.Linear(108, 2))
    network[2].weight.data.zero_()[1].view(3, 6, 6)[:, 2, 2] = 8
    kept = {}
    for defense in ("", "adversarial:1,share=1"):
        options = {"steps": 60, "batch_size": 32, "learning_rate": 0.3, "augment": False, "validation": 0}
        clo.train(network, (images[:160], labels[:160]), f"m{len(kept)}", defense=defense, **options)
        scored = images[160:], labels[160:]
        kept[defense] = (
            clo.evaluate(network, scored, checkpoint=f"m{len(kept)}", budget=1, queries=40).rows[0].attack_acc
        )
    assert kept[""] < 0.2 < 0.8 < kept["adversarial:1,share=1"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "spec",
    [
        "vax-a-net",
        "adversarial:3x3",
        ["adversarial:2", "volumizer:2"],
        ["denoiser:steps=10", "jujutsu", "band-smoothing"],
    ],
)
def test_an_interrupted_run_resumes_to_the_same_model(spec, device, cnn, data, monkeypatch):
    monkeypatch.setattr(schedule, "CHECKPOINT_SECONDS", 0)
    options = {"defense": spec, "steps": 4, "batch_size": 8, "device": device}

    def interrupt(stage, share):
        if (stage, share) == ("Training", 0.5):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        clo.train(cnn, data, "broken", **options, progress=interrupt)
    for out in ("broken", "whole", "whole"):
        clo.train(cnn, data, out, **options)
    assert Path("broken/model.safetensors").read_bytes() == Path("whole/model.safetensors").read_bytes()
    assert weights_digest(cnn) == weights_digest(small_cnn())
    row = clo.evaluate(cnn, (noise(3, seed=5), [0, 1, 2]), checkpoint="whole", budget=1, queries=4, device=device).rows[
        0
    ]
    assert (row.certified_acc is not None) == ("volumizer:2" in spec)


def test_a_users_network_is_stored_without_its_code_and_never_scored_on_its_training_images():
    write_folders(Path("data"), noise(40), [row % 4 for row in range(40)])
    Path("mine.py").write_text(FACTORY)

    def run(*arguments):
        return CliRunner().invoke(app, [*arguments])

    trained = run("train", "--model", "mine.py:build", "--dataset", "data", "--defense", "jujutsu", "--out", "fitted")
    assert "--model mine.py:build --checkpoint fitted" in trained.output
    assert "runs no code" in run("evaluate", "--model", "fitted").output
    named = "--model", "mine.py:build", "--checkpoint", "fitted"
    more = "--defense", "median", "--defense", "lgs"
    [row] = json.loads(run("evaluate", *named, *more, "--budget", "1", "--queries", "4", "--json").stdout)
    assert (row["n"], row["defense"]) == (4, "median + lgs + jujutsu:images=4")
    assert (run("verify", "runs").exit_code, run("verify", "runs", *named).exit_code) == (2, 0)


def test_a_model_folder_gains_a_defense_and_keeps_its_own(data):
    first = clo.train("mlp", data, "first", defense="median", steps=2, batch_size=8)
    second = clo.train("first", (noise(8, seed=4), data[1][:8]), "second", defense="denoiser:steps=10", validation=0)
    before, after = clo.load_model("first"), clo.load_model("second")
    assert second.defense == ["denoiser:window=2,threshold=0.1,steps=10", first.defense]
    assert torch.equal(after.network[1](data[0] / 255), before(data[0] / 255))
    assert (before.trained_on < after.trained_on, len(after.trained_on - before.trained_on)) == (True, 8)
    with pytest.raises(clo.CloBenchError, match="needs whole images"):
        clo.train("first", data, "third", defense="volumizer")
    with pytest.raises(clo.CloBenchError, match="holds a whole model"):
        clo.evaluate(small_cnn(), data, checkpoint="first")


def test_timms_weights_keep_their_head_for_their_own_classes(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **more: create(name, **more))
    write_folders(Path("data"), noise(8, 32), ["n01443537", "toaster"] * 4)
    config = clo.train("test_resnet.r160_in1k", "data", "fitted", defense="jujutsu", size=48)
    assert (len(config.class_names), config.own_network, config.history) == (1000, False, [])
    assert clo.load_model("fitted")(torch.rand(1, 3, 32, 32)).shape == (1, 1000)


def test_defenses_run_in_the_order_given():
    images = noise(2) / 255
    one, two = (defended(spec, nn.Identity()) for spec in ("lgs:threshold=0", "median"))
    assert torch.equal(defended(["lgs:threshold=0", "median"], nn.Identity())(images), two(one(images)))


@pytest.mark.parametrize(
    ("specs", "sound"),
    [
        (["volumizer:2", "median"], True),
        (["median", "volumizer:2"], False),
        (["patchcleanser:2x2,masks=2", "lgs"], True),
        (["lgs", "patchcleanser:2x2,masks=2"], False),
        (["band-smoothing:3", "pixel-repair"], True),
        (["prosis2d", "band-smoothing:3"], False),
    ],
)
def test_a_chain_keeps_a_certificate_only_if_it_comes_first(specs, sound, cnn, data):
    report = clo.evaluate(cnn, data, defense=specs, budget="2x2", queries=10, limit=4, out="results")
    assert (report.rows[0].certified_acc is not None, "no certificate" in " ".join(report.notes)) == (sound, not sound)
    assert [verdict.problems for verdict in clo.verify("results", cnn, data)] == [[]]


def test_a_file_in_a_chain_runs_only_when_it_is_named(cnn, data):
    Path("mine.py").write_text(
        "class Same:\n    version = 1\n    def wrap(self, classifier):\n        return classifier"
    )
    clo.evaluate(cnn, data, defense=["median", "mine.py:Same"], budget=1, queries=1, out="results")
    with pytest.raises(clo.CloBenchError, match="code runs only when you name it"):
        clo.verify("results", cnn, data)
    assert not clo.verify("results", cnn, data, defense=["median", "mine.py:Same"])[0].problems


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (["volumizer:2", "jujutsu"], "Name it before"),
        (["prosis2d", "volumizer:2"], "No gradient reaches"),
        ("adversarial:3x3,attack=npixel", "cannot attack"),
        ("adversarial:attack=mine.py:Attack", "runs no code"),
        (["jujutsu", "jujutsu:5x5"], "only once"),
        ("vax-a-net:4", "not one patch"),
    ],
)
def test_what_cannot_be_trained_is_refused(spec, message, cnn, data):
    with pytest.raises(clo.CloBenchError, match=message):
        clo.train(cnn, data, "model", defense=spec, steps=1)


def ablated(images, width):
    """The bands of a plain implementation, [bands, n, 3, height, width]."""
    columns = torch.arange(images.shape[3])
    starts = range(1 - width, len(columns))
    return torch.stack([torch.where((columns >= at) & (columns < at + width), images, 0.5) for at in starts])


def test_band_smoothing_equals_a_loop_over_ablated_images(cnn):
    images = (noise(5) / 255).requires_grad_()
    found, expected = (
        defended("band-smoothing:3", cnn).parts(images),
        torch.stack(list(map(cnn, ablated(images, 3))), 1),
    )
    assert torch.allclose(found, expected, atol=1e-4)
    gradients = [torch.autograd.grad(each.square().sum(), images)[0] for each in (found, expected)]
    assert torch.allclose(*gradients, rtol=1e-3, atol=1e-2)


@torch.no_grad()
def test_a_transformer_runs_only_the_tokens_of_a_band():
    torch.manual_seed(0)
    options = {"img_size": 12, "patch_size": 2, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 4}
    vit, images, expected = timm.models.VisionTransformer(**options).eval(), noise(2) / 255, []
    for start, band in zip(range(-2, 12), ablated(images, 3), strict=True):
        tokens, first = vit._pos_embed(vit.patch_embed(band)), min(4, max(0, start) // 2)
        kept = torch.cat([tokens[:, :1], tokens[:, 1:].view(2, 6, 6, 16)[:, :, first : first + 2].flatten(1, 2)], 1)
        expected.append(vit.forward_head(vit.norm(vit.blocks(kept))))
    model = defended("band-smoothing:3", vit)
    assert torch.allclose(model.parts(images), torch.stack(expected, 1), atol=1e-5)
    assert model.uncertified(images) is None


@pytest.mark.parametrize("device", DEVICES)
def test_no_patch_breaks_what_band_smoothing_certifies(device):
    network, labels = Function(lambda images: images.amax((2, 3))), torch.arange(6) % 3
    images = noise(6, 16) // 4
    images[torch.arange(6), labels, 3, :16] = 200
    images[3:, :, 3, 6:] = 0
    options = {"defense": "band-smoothing:2", "budget": "3x3", "queries": 60, "device": device}
    row = clo.evaluate(network, (images, labels), "standard", **options).rows[0]
    assert 0.5 <= row.certified_acc <= row.attack_acc < 1


@torch.no_grad()
def test_a_transformer_behind_another_defense_keeps_its_tokens():
    vit = timm.models.VisionTransformer(img_size=12, patch_size=2, embed_dim=16, depth=1, num_heads=2).eval()
    tokens = []
    vit.blocks.register_forward_pre_hook(lambda layer, inputs: tokens.append(inputs[0].shape[1]))
    for inner, count in (("median", 13), ("watermarking", 37)):
        defended(["band-smoothing:3", inner], vit)(noise(1) / 255)
        assert tokens[-1] == count


def test_a_vote_inside_another_defense_gives_gradients(cnn, data):
    for specs in (["patchcleanser:masks=2", "volumizer:2"], ["volumizer:2", "band-smoothing:3"]):
        assert clo.evaluate(cnn, data, defense=specs, budget=1, queries=3, limit=2).rows[0].flags == ()


@pytest.mark.parametrize("defense", ["adversarial:2", "vax-a-net", "jujutsu", "denoiser:steps=10", "band-smoothing"])
def test_a_foolbox_model_that_flattens_with_view_is_trained_as_a_copy(defense):
    network = nn.Sequential(nn.Conv2d(3, 2, 3, 4), Function(lambda maps: maps.view(len(maps), -1)), nn.Linear(128, 3))
    before, model = weights_digest(network), foolbox.PyTorchModel(network.eval(), (0, 1))
    assert clo.train(model, "shapes", "model", defense=defense, steps=1, limit=8).test_accuracy is not None
    assert weights_digest(network) == before != weights_digest(clo.load_model(model, "model"))


def test_a_label_map_is_stored_and_a_changed_module_is_not_reused():
    network, turned = small_cnn(classes=3), {"ellipse": 1, "rectangle": 2, "triangle": 0}
    options = {"steps": 1, "limit": 30, "label_map": turned, "size": 40}
    config = clo.train(network, "shapes", "model", **options)
    report = clo.evaluate(network, checkpoint="model", limit=30, budget=1, queries=1)
    assert (report.manifests[0].setup.label_map, report.rows[0].clean_acc) == (turned, config.test_accuracy)
    with pytest.raises(clo.CloBenchError, match="would upscale"):
        clo.evaluate(network, checkpoint="model", size=40)
    network.offset = 5
    with pytest.raises(clo.CloBenchError, match="other settings"):
        clo.train(network, "shapes", "model", **options)


def test_validation_leaves_out_what_the_starting_model_was_trained_on(data):
    clo.train("mlp", data, "first", steps=1, validation=0)
    assert clo.train("first", data, "second", steps=1, validation=0.25).images["validation"] == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", clo.available("defenses"))
def test_every_defense_trains_is_attacked_and_replays(name, device, cnn, data):
    options = {"denoiser": ":steps=10", "patchcleanser": ":2x2,masks=2", "prosis3d": ":patch=6", "volumizer": ":grid=2"}
    clo.train(cnn, data, "m", defense=name + options.get(name, ""), steps=2, batch_size=8, device=device)
    model, unseen = clo.load_model(cnn, "m"), (noise(3, seed=9), [0, 1, 2])
    clo.evaluate(model, unseen, "standard", budget="2x2", queries=8, device=device, out="out")
    [verdict] = clo.verify("out", model, unseen, device=device)
    assert (verdict.records, verdict.problems) == (3, [])
