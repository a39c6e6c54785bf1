"""A bench whose recipe has a scripted teacher."""

import json
from dataclasses import dataclass

from tests.teacher import prompt_of
from tests.tiny import TOPICS, write_jsonl
from xtrain_dagster.stages.data.parts import open_parts


def topic_of(body):
    noun = prompt_of(body).split()[-1]
    return next(topic for topic, nouns in TOPICS.items() if noun in nouns)


def echo(body):
    return f"re {prompt_of(body)}"


def unanswered(rows):
    return [{"prompt": row["prompt"]} for row in rows]


@dataclass
class Writing:
    bench: object
    server: object

    def put(self, name, content):
        if not isinstance(content, str):
            return write_jsonl(self.bench.data / name, content)
        self.bench.data.mkdir(parents=True, exist_ok=True)
        (self.bench.data / name).write_text(content)
        return self.bench.data / name

    def changes(self, more=None):
        return {"data.generate": "answers", "teacher": self.server.section, **(more or {})}

    def build(self, more=None, to="source_rows"):
        self.results = self.bench.build(to, self.changes(more))
        return self.results

    def records(self, more=None):
        return open_parts(self.build(more)["source_rows"].path)[1].to_pylist()

    def chats(self, more=None):
        """What each kept row's turns say, and then its teacher."""
        return [
            (*(turn["content"] for turn in json.loads(each["row"])["messages"]), each["teacher"])
            for each in self.records(more)
            if not each["reason"]
        ]

    @property
    def asked(self):
        return sorted(map(prompt_of, self.server.requests))

    @property
    def notices(self):
        return "\n".join(n for each in self.results.values() for n in each.output.notices)
