"""A user's model may raise any exception where we only try something out."""

from toys import Wrapped

import robustbench_clo as clo


def test_a_model_that_cannot_be_copied_still_gets_a_defense(cnn, data):
    class Config(dict):
        __getattr__ = dict.__getitem__

    options = {"budget": 1, "queries": 3, "defense": "median"}
    expected = clo.evaluate(cnn, data, **options).rows[0].n_correct
    cnn.config = Config(size=12)
    assert clo.evaluate(cnn, data, **options).rows[0].n_correct == expected


def test_a_model_that_refuses_small_maps_is_padded(cnn, data):
    cnn[0].padding = 0, 0

    def strict(model, images):
        if (maps := model[0](images)).shape[2] < 3:
            raise Exception("too small")
        return model[1:](maps)

    assert clo.to_3d(Wrapped(strict, cnn), (3, 3), 16, depth=1).padded
