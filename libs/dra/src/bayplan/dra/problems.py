"""What an operator should see to, gathered from the kit and from the driver."""

from collections.abc import Iterator, Mapping

import structlog

from bayplan.common.aio.latest import Latest

log = structlog.get_logger()


class Problems:
    """Messages for the operator, by topic. The kit's are cluster, kubelet, slices and classes."""

    def __init__(self) -> None:
        self.by_topic: Latest[Mapping[str, tuple[str, ...]]] = Latest({})

    def set(self, topic: str, *messages: str) -> None:
        """Replaces the topic's messages, and logs those that are new."""
        before = self.by_topic.value
        for message in messages:
            if message not in before.get(topic, ()):
                log.error(message, topic=topic)
        if messages != before.get(topic, ()):
            self.by_topic.set({**before, topic: messages})

    def __iter__(self) -> Iterator[str]:
        return (message for messages in self.by_topic.value.values() for message in messages)
