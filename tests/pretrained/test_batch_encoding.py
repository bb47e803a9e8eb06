"""transformers' own batch class in a guard file."""

from tests.core.test_guard_gradients import check_mapping


def test_a_batch_encoding_keeps_its_class_and_its_samples_are_found(tmp_path):
    check_mapping(tmp_path, "BatchEncoding")
