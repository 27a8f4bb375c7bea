"""The rules of a regression model and of a survival model, made to order."""

from cattctl.engine.bundle.rules import RiskRule, ValueRule

VALUE = ValueRule(
    name="<b>size</b>",
    centre=40.0,
    scale=10.0,
    lowest=5.0,
    highest=75.0,
    spread=10.0,
    errors=(-8.0, 12.0),
    learned=True,
)
RISK = RiskRule(
    name="os_months",
    centre=0.2,
    scale=0.5,
    spread=0.8,
    times=(0.0, 12.0, 24.0, 36.0),
    survival=(1.0, 0.8, 0.5, 0.4),
    learned=True,
)
