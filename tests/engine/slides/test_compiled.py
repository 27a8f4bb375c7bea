"""An install without the C core says so."""

from cattctl import Engine
from cattctl.engine.slides import compiled
from tests.service.parts import STORED


def test_the_first_engine_that_reads_slides_logs_that_the_core_is_missing(monkeypatch, caplog):
    def warnings_of(bundle):
        caplog.clear()
        Engine(STORED / "bundle-4" / bundle, backend="cpu").close()
        return [record.levelname for record in caplog.records if "C core is missing" in record.message]

    compiled.warn_if_missing.cache_clear()
    assert warnings_of("slide.catt") == []
    compiled.warn_if_missing.cache_clear()
    monkeypatch.setattr(compiled, "core", None)
    assert warnings_of("features.catt") == []
    assert warnings_of("slide.catt") == ["WARNING"]
    assert warnings_of("slide.catt") == []
