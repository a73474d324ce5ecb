"""What chat datasets call their fields and roles. To read another dataset, add its names here."""

from gptkiln.corpus.fields import Names

# Each meaning, and the names that datasets give it, best first. Letter case, spaces and underscores do not count.
RECORD = Names(
    turns="messages conversations conversation dialog dialogue chat turns contents",
    system="system system_prompt system_message system_instruction",
    history="history",
    prompt="instruction instructions prompt prompts question questions query problem user human input inputs",
    context="input context passage",  # all of these follow the prompt
    choices="choices options",
    lettered_choices=(),  # columns named A, B and so on, in a file whose answers show that they are choices
    thinking="reasoning_content thinking reasoning",
    reply="output outputs completion response responses answer answers reply solution assistant target targets "
    "answer_key correct_answer",
    chosen="chosen chosen_messages chosen_response response_chosen preferred_output response_j",
    rejected="rejected rejected_messages rejected_response response_rejected non_preferred_output response_k",
    is_good="label kto_tag",
    tools="tools functions",
    images="images image",
    recordings="audios audio videos video",
)
TURN = Names(
    role="role from speaker author",
    content="content value text parts",
    thinking="reasoning_content thinking reasoning",
    is_target="weight loss_weight loss train training",
    calls="tool_calls function_call",
    name="name",
    tool_call_id="tool_call_id",
)
PART = Names(type="type", content="text value content thinking")
ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "model", "bot", "ai"], "assistant"),
    **dict.fromkeys(["function_call", "tool_call"], "call"),  # ShareGPT's: an assistant's turn, which is a call in JSON
    **dict.fromkeys(["tool", "function", "observation", "ipython", "function_response", "tool_response"], "tool"),
}
PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text"], "text"),
    **dict.fromkeys(["reasoning", "thinking"], "thinking"),
    **dict.fromkeys(["tool_call", "tool_use"], "call"),
}
