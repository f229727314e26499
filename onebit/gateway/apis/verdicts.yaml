# The verdict on every field that the official SDKs know. `make docs` writes docs/fields.md from this.
#
# A name is a field of the request, with dots for what lies within one, or a field of a `message`, `item`, `block`,
# `call` or `tool`. `NAME[TYPE]` is one type of it. A verdict covers what lies within, unless that has its own.
# verdicts.py enforces `refused` and `left_out`. Null, false, 0, "" and [] ask for nothing, as does `unless`.

chat:
- honoured: >
    messages temperature top_p seed stop n max_tokens max_completion_tokens frequency_penalty presence_penalty logit_bias
    logprobs top_logprobs stream stream_options stream_options.include_usage tools tool_choice parallel_tool_calls
    response_format response_format[json_object] response_format[json_schema] response_format.json_schema
    response_format.json_schema.schema message[system] message[developer] message[user] message[assistant] message[tool]
    message.role message.content message.tool_calls block[text] block.text block[image_url] block.image_url
    block.image_url.url call[function] call.function tool[function] tool.function tool.function.name
    tool.function.description tool.function.parameters
- adapted: model
  note: Chooses the model and the preset.
- adapted: reasoning_effort
  note: Becomes the nearest level that the template takes.
- adapted: verbosity response_format.json_schema.description
  note: Becomes an instruction.
- adapted: tool_choice[function] tool_choice[allowed_tools]
  note: Only those tools are offered.
- adapted: call.id message.tool_call_id
  note: Pairs each result with its call.
- adapted: message.name message.refusal block[refusal]
  note: Becomes text, unless the template shows it. The assistant's own name is left to the template.
- adapted: block[input_audio] block[file]
  note: &media Goes to a model that can read it. Otherwise it is a note, or in the latest message a 400.
- no_effect: >
    user safety_identifier store metadata service_tier prediction prompt_cache_key prompt_cache_options
    prompt_cache_retention block.prompt_cache_breakpoint stream_options.include_obfuscation response_format[text]
    response_format.json_schema.name
- no_effect: response_format.json_schema.strict tool.function.strict
  note: &strict The engine's grammar applies either way.
- no_effect: block.image_url.detail
  note: &detail The model's projector decides.
- refused: audio modalities message.audio
  unless: [[text], {}]
  note: The answer can only be text. Leave it out.
- refused: functions function_call message[function] message.function_call
  unless: [none, auto, {}]
  note: Use `tools`, `tool_choice` and `tool_calls`, which replaced it.
- refused: tool[custom] tool_choice[custom] call[custom]
  note: Offer a function tool, or use /v1/responses, which takes custom tools.
- refused: web_search_options
  note: It searches nothing. Offer a function tool that does.
- refused: moderation
  note: &moderation It moderates nothing. Leave it out.

completions:
- honoured: >
    prompt temperature top_p seed stop n max_tokens frequency_penalty presence_penalty logit_bias stream
- adapted: model
  note: Chooses the model and the preset.
- adapted: suffix
  note: &suffix The model fills in the middle. One that was not trained for that gives a 400.
- adapted: logprobs
  note: They come in this API's form too. `text_offset` counts from the answer's start.
- no_effect: user stream_options
  note: A stream always ends with its usage.
- refused: echo
  note: The engine has no probabilities for a prompt. Put the prompt before the answer yourself.
- refused: best_of
  unless: [1]
  note: Ask for `n` answers with `logprobs`, and choose among them.

embeddings:
- honoured: input encoding_format
  note: Token ids get a 400, since they may be another tokenizer's. `/embeddings` takes them.
- adapted: model
  note: Chooses the model.
- adapted: dimensions
  note: &dimensions Each vector is cut, and scaled to unit length. That suits only a model that was trained for it.
- no_effect: user

responses:
- honoured: >
    input instructions temperature top_p max_output_tokens top_logprobs include stream tools tool_choice
    parallel_tool_calls text text.format text.format[json_object] text.format[json_schema] text.format.schema
    item[message] item[function_call] item[function_call_output] item[reasoning] item.role item.content item.name
    item.arguments item.output block[input_text] block[output_text] block[reasoning_text] block[refusal] block.text
    block.refusal block[input_image] block.image_url tool[function] tool.name tool.description tool.parameters
  note: Of `include`, only `message.output_text.logprobs` has anything to add. The engine refuses that in a stream with tools.
- adapted: model
  note: Chooses the model and the preset.
- adapted: extra_params
  note: &extra Is laid over the chat request.
- adapted: reasoning reasoning.effort
  note: Becomes the nearest level that the template takes.
- adapted: text.verbosity text.format.description
  note: Becomes an instruction.
- adapted: truncation
  note: With `auto`, the oldest turns are dropped until the prompt fits.
- adapted: tool_choice[function] tool_choice[custom] tool_choice[allowed_tools]
  note: Only those tools are offered.
- adapted: tool[namespace] tool.tools item.namespace
  note: Its tools are offered as `NAMESPACE__TOOL`. Calls come back with their own `name` and `namespace`.
- adapted: tool[custom] tool.format item[custom_tool_call] item[custom_tool_call_output] item.input
  note: Is offered as a function of one string. Its grammar is shown to the model, and not enforced.
- adapted: tool.output_schema
  note: Joins the description.
- adapted: item.call_id
  note: Pairs each result with its call.
- adapted: item.summary block[summary_text]
  note: Stands in for reasoning that has no `content`.
- adapted: item[additional_tools] item[tool_search_output] item[configuration_update] item.tools item.reasoning item.text
  note: Its tools and options hold for the whole request.
- adapted: block[input_audio] block[input_file] block[input_video_reference] block.file_id
  note: *media
- adapted: >
    item[web_search_call] item[file_search_call] item[code_interpreter_call] item[image_generation_call]
    item[computer_call] item[computer_call_output] item[local_shell_call] item[local_shell_call_output] item[shell_call]
    item[shell_call_output] item[apply_patch_call] item[apply_patch_call_output] item[tool_search_call] item[mcp_call]
    item[mcp_list_tools] item[mcp_approval_request] item[mcp_approval_response] item[clock_call] item[clock_call_output]
    item[current_time_reminder] item[reasoning_deadline] item[program] item[program_output] item[video_metadata_call]
    item[video_metadata_call_output] item[video_read_call] item[video_read_call_output] item[compaction]
  note: &as_text Is shown as text, less what is encrypted or encoded. So is a type that no SDK knows.
- adapted: >
    tool[web_search] tool[web_search_2025_08_26] tool[web_search_preview] tool[web_search_preview_2025_03_11]
    tool[file_search] tool[code_interpreter] tool[image_generation] tool[mcp] tool[clock] tool[video_read]
    tool[programmatic_tool_calling] tool[tool_search] tool[computer] tool[computer_use_preview] tool[local_shell]
    tool[shell] tool[apply_patch]
  note: &not_offered Is not offered to the model, and the header names it.
- left_out: context_management image
  note: &too_long A prompt that is too long is an error.
- left_out: reasoning.context reasoning.experimental
  unless: [auto]
  note: The template decides which earlier reasoning the model sees.
- left_out: personality
  note: Give a style in `instructions`.
- no_effect: >
    user safety_identifier metadata service_tier storage_routing access_programs max_tool_calls stream_options
    prompt_cache_key prompt_cache_retention prompt_cache_options prompt_cache_options.mode prompt_cache_options.ttl
    prompt_cache_options.comparison_response_id text.format[text] text.format.name item.id item.status item.phase
    item.async item.caller item.encrypted_content block.annotations block.logprobs block.prompt_cache_breakpoint
- no_effect: store
  note: Nothing is stored, and the response says so.
- no_effect: reasoning.summary reasoning.generate_summary
  note: Reasoning is given whole, as `content`.
- no_effect: tool.defer_loading tool.allowed_callers tool.async
  note: Every function is offered at the start, for the model itself to call.
- no_effect: text.format.strict tool.strict
  note: *strict
- no_effect: block.detail
  note: *detail
- refused: conversation previous_response_id item[item_reference]
  note: "It stores no conversations. Send every item whole in `input`, with `store: false`."
- refused: prompt
  note: It stores no prompts. Send the text as `instructions`.
- refused: background background_options prompt_cache_options.prewarm
  note: It answers while the client waits. Leave it out.
- refused: item[compaction_trigger]
  note: Ask the model for a summary in a message.
- refused: item.tools.add item.tools.remove item.tools.replace
  note: Send the tools that hold now as `tools`.
- refused: reasoning.mode
  unless: [standard]
  note: Use `reasoning.effort`.
- refused: moderation
  note: *moderation
- refused: >
    tool_choice[web_search_preview] tool_choice[web_search_preview_2025_03_11] tool_choice[file_search]
    tool_choice[code_interpreter] tool_choice[image_generation] tool_choice[mcp] tool_choice[programmatic_tool_calling]
    tool_choice[computer] tool_choice[computer_use] tool_choice[computer_use_preview] tool_choice[shell]
    tool_choice[apply_patch]
  note: It has no built-in tools. Offer a function tool.

messages:
- honoured: >
    messages system max_tokens stop_sequences stream tools tool_choice tool_choice[any] tool_choice[none]
    tool_choice.disable_parallel_tool_use thinking thinking[enabled] thinking[disabled] thinking.budget_tokens
    output_config output_config.format output_format message[user] message[assistant] message[system] message.role
    message.content block[text] block[image] block[thinking] block[tool_use] block[tool_result] block.text block.source
    block.thinking block.name block.input block.content tool[custom] tool.name tool.description tool.input_schema
  note: Build 9222 does not say which stop sequence matched, so its answer ends with `end_turn`.
- adapted: model
  note: Chooses the model and the preset.
- adapted: extra_params
  note: *extra
- adapted: output_config.effort message.output_config
  note: Becomes the nearest level that the template takes. The last one holds.
- adapted: tool_choice[tool]
  note: Only that tool is offered.
- adapted: block.id block.tool_use_id
  note: Pairs each result with its call.
- adapted: block.is_error block.status
  note: The result says that the tool failed, or is still running.
- adapted: block[document] block[search_result] block[compaction] block.title block.context
  note: Becomes text. A PDF is a note, or in the latest message a 400.
- adapted: block[tool_reference] tool.defer_loading
  note: Where the template cannot show a tool later, it is offered at the start, and the reference is its name.
- adapted: block[tool_addition] block[tool_removal] block.tool_changes
  note: The tools that hold at the end hold for the whole request.
- adapted: message.clear_at
  note: The message is left out once the user has written again.
- adapted: tool.input_examples
  note: Joins the description.
- adapted: block[redacted_thinking] block[fallback]
  note: Holds nothing to read. It is left out, and the header names it.
- adapted: >
    block[server_tool_use] block[web_search_tool_result] block[web_fetch_tool_result] block[advisor_tool_result]
    block[code_execution_tool_result] block[bash_code_execution_tool_result] block[tool_search_tool_result]
    block[text_editor_code_execution_tool_result] block[mcp_tool_use] block[mcp_tool_result] block[mcp_tool_listing]
    block[container_upload] block[browser_state]
  note: *as_text
- adapted: >
    tool[web_search_*] tool[web_fetch_*] tool[code_execution_*] tool[bash_*] tool[text_editor_*] tool[computer_*]
    tool[browser_toolset_*] tool[memory_*] tool[advisor_*] tool[tool_search_tool_*] tool[wait_*] tool[mcp_toolset]
  note: *not_offered
- left_out: context_management output_config.task_budget
  note: *too_long
- left_out: mcp_servers
  note: Their tools are not offered.
- left_out: block.citations
  unless: [{enabled: false}]
  note: The answer has no citations.
- no_effect: >
    metadata user_profile_id workspace_id billing_policy service_tier speed inference_geo betas diagnostics fallbacks
    fallback_credit_token server_timeout_minutes cache_control block.cache_control tool.cache_control
    tool.eager_input_streaming tool.allowed_callers block.signature block.encrypted_content block.caller
    block.toolset_name block.transformations tool_choice[auto] resumption resumption[enabled] resumption[disabled]
- no_effect: thinking[adaptive] thinking[between_tools] thinking.display thinking.block_binding
  note: The template decides whether the model thinks, and its thinking is given whole.
- no_effect: tool.strict
  note: *strict
- refused: thread resumption.token
  note: It stores no conversations. Send every message in `messages`.
- refused: compaction
  note: Ask the model for a summary in a message.
- refused: container
  note: It runs no code. Offer a tool that does.

ollama:
- honoured: >
    messages prompt system raw images input stream format think tools logprobs top_logprobs options options.num_predict
    options.temperature options.top_k options.top_p options.min_p options.typical_p options.seed options.stop
    options.repeat_penalty options.repeat_last_n options.presence_penalty options.frequency_penalty options.mirostat
    options.mirostat_tau options.mirostat_eta message.role message.content message.thinking message.images
    message.tool_calls tool.function
- adapted: model name
  note: Chooses the model and the preset.
- adapted: keep_alive
  note: Replaces `--idle-unload` until the model is next unloaded.
- adapted: truncate
  note: >
    A text to embed loses its end, unless this is false. A chat or a prompt is cut only if it is true: the oldest turns
    go first, then the start of the last.
- adapted: context
  note: It holds the earlier turns, and not token ids, so only one from onebit can be sent back.
- adapted: suffix
  note: *suffix
- adapted: dimensions
  note: *dimensions
- adapted: message.tool_name message.tool_call_id
  note: Pairs each result with its call.
- left_out: >
    options.num_ctx options.num_batch options.num_gpu options.main_gpu options.num_thread options.numa options.low_vram
    options.f16_kv options.logits_all options.vocab_only options.use_mmap options.use_mlock options.embedding_only
    options.draft_num_predict
  note: The plan decides how a model is loaded. Set the context with `--ctx-per-slot`.
- left_out: options.tfs_z options.penalize_newline
  note: The engine has no such sampler.
- no_effect: shift options.num_keep
  note: An answer that fills the context ends with `length`, unless the engine has `--context-shift`.
- no_effect: tool.type
- refused: template
  note: "It uses the model's own chat template. Leave it out, or send `raw: true`."
- refused: width height steps
  note: It draws no images.
