from benchmarks.intervals import coverage


def test_the_intervals_of_a_cross_validated_classifier_that_knows_nothing_hold_chance():
    found = coverage(separation=0, studies=100)
    assert found["AUC, plain"] < 0.9 < found["AUC, widened"]
    assert found["difference, plain"] < 0.9 < found["difference, widened"]
