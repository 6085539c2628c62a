"""Conversations into ids and a loss mask, through any chat template. Start reading at `Chat` in `_chat`.

| Module | Its job |
|---|---|
| `_schemas` | A record of any schema into messages, or into a prompt and its completion |
| `_unread` | Refusing a record that has more than its schema reads, such as images |
| `_messages` | Checking messages, and giving them the form that a template reads |
| `_template` | Finding and running templates |
| `_marks` | Where each text of a message lies in the rendered text |
| `_turns` | Where each answer starts and stops |
| `_outline` | A short cut past `_marks` and `_turns`, for plain conversations |
| `_encoding` | From characters to tokens |
| `_chat` | All of these in turn |
"""

from guideloom._ingest.tokenizers.chat._chat import Chat, Choices, TrainOn
from guideloom._ingest.tokenizers.chat._encoding import Rendered
from guideloom._ingest.tokenizers.chat._messages import Unsupported
from guideloom._ingest.tokenizers.chat._schemas import KEYS, SchemaName, prompt_alone, schema_hint
