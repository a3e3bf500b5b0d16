"""foolbox and ART: their attacks here, and their models under our attacks."""

import foolbox
import numpy as np
import pytest
import torch
from toys import Wrapped, broken, linear, noise

import robustbench_clo as clo
from robustbench_clo.attacks.from_foolbox import Foolbox


def test_foolbox_breaks_here_what_it_breaks_alone(cnn, data):
    images, labels = data[0][2:] / 255, data[1][2:]
    found = foolbox.attacks.L0FMNAttack(steps=40, gamma=0.2).run(
        foolbox.PyTorchModel(cnn, (0, 1), "cpu"), images, labels
    )
    found = (found * 255).round() / 255
    alone = ((found != images).any(1).sum((1, 2)) <= 8) & (cnn(found).argmax(1) != labels)
    report = clo.evaluate(cnn, (images, labels), "foolbox:L0FMNAttack:steps=40,gamma=0.2", budget=8, tuned=False)
    assert set() < set(alone.nonzero()[:, 0].tolist()) <= broken(report, 8)


@pytest.mark.parametrize("attack", ["Pointwise", "L0BrendelBethge"])
def test_an_image_without_a_start_does_not_stop_the_others(attack):
    model, images = linear(4), noise(3, 4)
    labels = model(images / 255).argmax(1)
    starts = []

    class NoStartAtFirst(foolbox.attacks.SaltAndPepperNoiseAttack):
        def run(self, model, inputs, criterion, **options):
            starts.append(inputs)
            return inputs if len(starts) == 1 else super().run(model, inputs, criterion)

    attack = Foolbox(attack, init_attack=NoStartAtFirst())
    report = clo.evaluate(model, (images, labels), attack, budget=16, queries=300)
    assert broken(report, 16) == {1, 2}


def test_a_few_steps_do_not_count_as_converged(cnn, data):
    assert not clo.evaluate(cnn, data, "foolbox:SaltAndPepperNoise,steps=5", budget=1).rows[0].converged


def test_pointwise_stops_at_the_limit(cnn, data):
    report = clo.evaluate(cnn, (data[0][:5], data[1][:5]), "foolbox:pointwise", budget=1, queries=50)
    assert max(record.passes for record in report.records()) == 50


def test_options_reach_art_and_its_target_is_ours(cnn, data, monkeypatch):
    from art.attacks.evasion import PixelAttack

    seen, generate = [], PixelAttack.generate
    monkeypatch.setattr(PixelAttack, "generate", lambda self, x, y: seen.append((self, y)) or generate(self, x, y))
    row = clo.evaluate(cnn, (data[0][:6], data[1][:6]), "art:PixelAttack,max_iter=2", budget=16, target=2).rows[0]
    assert {(attack.max_iter, attack.th, attack.targeted, y.argmax()) for attack, y in seen} == {(2, 16, True, 2)}
    assert row.target_success > 0.5


def test_arts_patch_learns_its_target(cnn, data):
    attack, untrained = (f"art:AdversarialPatch,max_iter=12,learning_rate={rate}" for rate in (0.2, 1e-6))
    others = noise(64, seed=7), [0] * 64
    rows = [
        clo.evaluate(cnn, data, each, budget="6x6", target=2, train_data=others).rows[0] for each in (attack, untrained)
    ]
    assert rows[0].target_success > rows[1].target_success


def assert_attacked_as_it_predicts(model, predict, data):
    report = clo.evaluate(model, data, "patch", budget="4x4", queries=40)
    attacked = torch.stack([record.paint(data[0][record.index]) for record in report.records()]).float()
    stored = np.stack([record.attacked_scores for record in report.records()])
    assert np.asarray(predict(attacked)) == pytest.approx(stored, abs=1e-3)
    assert report.rows[0].beta < 0.5
    return report


def test_a_foolbox_model_brings_its_bounds_and_preprocessing(cnn, data):
    preprocessing = {"mean": [-10.0, 0, 10], "std": [250.0, 260, 270], "axis": -3, "flip_axis": -3}
    model = foolbox.PyTorchModel(cnn, (0, 255), "cpu", preprocessing)
    assert_attacked_as_it_predicts(model, model, data)


@pytest.mark.parametrize("channels_first", [True, False])
def test_an_art_classifier_brings_its_range_and_defenses(channels_first, cnn, data):
    from art.defences.postprocessor import Rounded
    from art.defences.preprocessor import FeatureSqueezing
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(
        Wrapped(lambda inner, x: inner((x if channels_first else x.permute(0, 3, 1, 2)).float()), cnn),
        torch.nn.CrossEntropyLoss(),
        (3, 12, 12) if channels_first else (12, 12, 3),
        4,
        channels_first=channels_first,
        clip_values=(0, 255),
        preprocessing=(0.0, 255.0),
        preprocessing_defences=FeatureSqueezing((0, 255), bit_depth=4),
        postprocessing_defences=Rounded(decimals=4),
        device_type="cpu",
    )

    def predict(images):
        return classifier.predict((images if channels_first else images.permute(0, 2, 3, 1)).numpy())

    report = assert_attacked_as_it_predicts(classifier, predict, data)
    assert report.rows[0].flags == ("hidden-gradients",)
