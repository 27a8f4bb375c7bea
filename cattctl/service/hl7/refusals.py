"""Why a message is not taken."""

from enum import Enum


class Condition(Enum):
    """The error conditions of HL7's table 0357, by their names there."""

    SEGMENT_SEQUENCE_ERROR = 100
    REQUIRED_FIELD_MISSING = 101
    DATA_TYPE_ERROR = 102
    TABLE_VALUE_NOT_FOUND = 103
    UNSUPPORTED_MESSAGE_TYPE = 200
    UNSUPPORTED_PROCESSING_ID = 202
    UNSUPPORTED_VERSION_ID = 203
    UNKNOWN_KEY_IDENTIFIER = 204
    APPLICATION_RECORD_LOCKED = 206
    APPLICATION_INTERNAL_ERROR = 207


class Refusal(Exception):
    """Nothing in a message was acted on. The cause is logged as well as sent, so it never quotes the message."""

    def __init__(self, condition: Condition, cause: str) -> None:
        super().__init__(cause)
        self.condition = condition
