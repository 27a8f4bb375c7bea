import pytest

from cattctl import CattctlError
from cattctl.cohort.cases import Case
from cattctl.cohort.matching import list_images, list_slides, match_cases


def match(folder, names, ids, searched=".", list_files=list_slides):
    """Return the cohort that these ids make of empty files with these names."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return match_cases([Case(slide_id, "x") for slide_id in ids], folder / searched, list_files(folder / searched))


def paired(folder, *arguments, **settings):
    sources = match(folder, *arguments, **settings).sources
    return {case.slide_id: source.path.relative_to(folder).as_posix() for case, source in sources.items()}


def found(folder, names, ids):
    cohort = match(folder, names, ids)
    return [source.path.name for source in cohort.sources.values()], list(cohort.left_out)


def test_ids_match_a_name_or_its_start(tmp_path):
    names = ["a.svs", "a.1.svs", "b c.SVS", "deep/TCGA-1.0F3.svs", "7.ndpi"]
    ids = ["a", "a.1", "b c.SVS", "TCGA-1", "7", "007", "TCGA"]
    assert found(tmp_path, names, ids) == ([name.rpartition("/")[2] for name in names], ["007", "TCGA"])


def test_a_uid_matches_no_longer_uid(tmp_path):
    names = ["1.2.840.5.1.svs", "1.2.840.6.svs"]
    assert found(tmp_path, names, ["1.2.840.5", "1.2.840.6"]) == (names[1:], ["1.2.840.5"])


def test_an_id_matches_a_name_that_looks_the_same(tmp_path):
    names = ["Mu\u0308ller.svs", "b c.svs", "x2.svs", "x\u00b2.svs"]
    assert found(tmp_path, names, ["M\u00fcller", "b\u00a0c.svs", "x2", "x\u00b2"]) == (names, [])


@pytest.mark.parametrize(
    ("names", "ids", "cause"),
    [
        (["a.1.svs", "a.2.svs"], ["a"], "a matches a.1.svs and a.2.svs"),
        (["x/s.svs", "y/s.svs"], ["s"], "s matches x/s.svs and y/s.svs"),
        (["a.svs"], ["a", "a.svs"], "both match a.svs"),
        (["a.svs"], ["b"], "it holds a.svs"),
    ],
)
def test_an_ambiguous_match_is_never_guessed(tmp_path, names, ids, cause):
    with pytest.raises(CattctlError, match=cause):
        found(tmp_path, names, ids)


@pytest.mark.parametrize(
    ("lost", "namesake", "searched"),
    [
        ("2023/A1", "2024/A1.svs", "."),
        ("2023\\A1.svs", "2024/A1.svs", "."),
        ("2023/A1", "2024/A1.0F3.svs", "."),
        ("2023/A1", "2024/A1.svs", "2024"),
        ("2023/A1", "A1.svs", "."),
        ("leeds/2024/A1", "york/2024/A1.svs", "."),
        ("/scans/2023/A1.svs", "2024/A1.svs", "."),
    ],
)
def test_an_id_never_takes_a_namesake_in_other_folders(tmp_path, lost, namesake, searched):
    assert paired(tmp_path, [namesake, "2024/B1.svs"], [lost, "2024/B1"], searched) == {"2024/B1": "2024/B1.svs"}


def test_ids_may_be_paths_from_before_the_cohort_was_moved(tmp_path):
    ids = ["D:\\scans\\2023\\A1.svs", "/mnt/scans/2024/A1.svs", "/mnt/scans/B1.svs"]
    names = ["2023/A1.svs", "2024/A1.svs", "B1.svs"]
    assert paired(tmp_path, names, ids) == dict(zip(ids, names, strict=True))


def test_an_image_is_never_taken_from_another_patient_s_folder(tmp_path):
    names = ["p0/images/a.png", "p1/images/a.png", "other/b.png", "c.png"]
    ids = ["p1/images/a.png", r"D:\study\p0\images\a.png", "p0/b.png", "old/c.png"]
    assert paired(tmp_path, names, ids, list_files=list_images) == {ids[0]: names[1], ids[1]: names[0]}
