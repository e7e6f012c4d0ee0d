from distrt.ir.modes import EVAL, TRAIN


def test_the_latest_choice_that_holds_a_path_decides():
    modes = TRAIN.choosing("a.b", True).choosing("a", False).choosing("a.c", True)
    paths = ["", "a", "ab", "a.b", "a.c", "a.c.d"]
    assert [modes.of(path) for path in paths] == [True, False, True, False, True, True]


def test_switching_to_and_fro_gives_equal_modes_so_that_programs_are_found_again():
    once = EVAL.choosing("", True).choosing("a", False)
    assert once.choosing("", False).choosing("", True).choosing("a", False) == once


def test_inference_trains_only_what_was_asked_to():
    modes = TRAIN.choosing("drop", True).for_inference()
    assert (modes.of("norm"), modes.of("drop")) == (False, True)
    assert TRAIN.choosing("", True).for_inference().of("norm")
