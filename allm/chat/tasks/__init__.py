"""The built-in conversation tasks. To add one, write its module, list it here, and add `prompts/tasks/NAME.yaml`."""

from allm.chat.tasks import channel, feature_value, generator, objection, reasons, timeline, unknown, verdict
from allm.chat.tasks.base import Task

TASKS: dict[str, Task] = {
    "verdict": verdict,
    "reasons": reasons,
    "objection": objection,
    "timeline": timeline,
    "feature_value": feature_value,
    "channel": channel,
    "generator": generator,
    "unknown": unknown,
}
