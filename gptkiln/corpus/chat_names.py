"""The names that chat datasets give to their fields and roles. To read another dataset, add its names here.

In the FieldNames tables, each keyword is a meaning that our code looks up. Its value lists the names that datasets use
for that meaning, in order of preference. Letter case, spaces, underscores and hyphens are ignored.
"""

from gptkiln.corpus.fields import FieldNames

# The fields of a record, which is one JSON object or one row of a table.
RECORD_FIELDS = FieldNames(
    turns="messages conversations conversation dialog dialogue chat turns contents",
    system="system system_prompt system_message system_instruction",
    history="history",
    prompt="instruction instructions prompt prompts question questions query problem user human input inputs",
    context="input context passage",  # every such field is appended to the prompt
    choices="choices options",
    # Columns named A, B and so on. chat_files.py fills these in if a file's answers show that they are choices.
    lettered_choices=(),
    thinking="reasoning_content thinking reasoning",
    reply="output outputs completion response responses answer answers reply solution assistant target targets "
    "answer_key correct_answer",
    chosen="chosen chosen_messages chosen_response response_chosen preferred_output response_j",
    rejected="rejected rejected_messages rejected_response response_rejected non_preferred_output response_k",
    is_good="label kto_tag",  # whether the reply is a good one, as in datasets for KTO
    tools="tools functions",
    images="images image",
    recordings="audios audio videos video",
)
# The fields of one message.
MESSAGE_FIELDS = FieldNames(
    role="role from speaker author",
    content="content value text parts",
    thinking="reasoning_content thinking reasoning",
    is_target="weight loss_weight loss train training",  # whether the loss is computed on this reply
    calls="tool_calls function_call",
    name="name",
    tool_call_id="tool_call_id",
)
# The fields of one part of a message's content, such as {"type": "text", "text": "Hi"}.
CONTENT_PART_FIELDS = FieldNames(type="type", content="text value content thinking")
# Maps each role that datasets use to our name for that role.
STANDARD_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),  # in ShareGPT, an assistant's tool call, as JSON
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
# Maps each `type` that datasets give a content part to our name for that type.
CONTENT_PART_TYPES = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **dict.fromkeys(["reasoning", "thinking"], "thinking"),
    **dict.fromkeys(["tool_call", "tool_use"], "call"),
}
