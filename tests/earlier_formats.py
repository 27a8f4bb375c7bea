"""Runs and bundles without what formats 4 and 5 added, for cases that tests/stored has no sample of."""

import json
import shutil
import zipfile


def _without(record, *names):
    return {name: value for name, value in record.items() if name not in names}


def as_run_3(source, target, **changes):
    """Copy a run. The copy has no calibration."""
    settings = json.loads((source / "run.json").read_text())
    settings["slides"] = [_without(x, "test_only", "inner_fold", "content_id", "marks") for x in settings["slides"]]
    settings = _without(settings, "evidence_scale") | {"format": 3, "calibration": None} | changes
    (shutil.copytree(source, target) / "run.json").write_text(json.dumps(settings))
    return target


def as_bundle_4(source, target, **changes):
    """Copy a bundle. The copy has no calibration."""
    with zipfile.ZipFile(source) as new, zipfile.ZipFile(target, "w") as old:
        manifest = json.loads(new.read("manifest.json"))
        manifest = _without(manifest, "classes_checked", "averages_strongest_tile", "evidence_scale")
        manifest["members"] = _without(manifest["members"], "training/marks.npy")
        if card := manifest["card"]:
            manifest["card"] = _without(card, "test_cases", "sites_held_out_auc", "site_alone_auc", "warnings")
        old.writestr("manifest.json", json.dumps(manifest | {"format": 4, "calibration": None} | changes))
        for name in manifest["members"]:
            old.writestr(name, new.read(name))
    return target
