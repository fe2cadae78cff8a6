// What is sent to the model, and what comes back. A turn is a question and its answer, as plain data.

const FULL_SHARE = 0.75; // Past this share of the context, too little is left for an answer.

export const newTurn = (question) => ({ question, content: "", reasoning: "", state: "streaming" });

/**
 * Streams the answer into the last of `turns`, and calls `onChange` as it grows. Its `firstSeen`
 * becomes the index of the oldest turn that the model was shown.
 *
 * When the context fills, the older half goes. Dropping one turn at a time would change the start
 * of every prompt, and so defeat the prefix cache. `overflowedFrom` is the `firstSeen` of an
 * earlier try at this answer, if that one filled the context.
 */
export async function answer(api, turns, options, signal, onChange) {
  const { system, fields, contextTokens, overflowedFrom } = options;
  const [turn, last] = [turns.at(-1), turns.length - 1];
  const previous = turns.findLast((each) => each !== turn && each.content);
  const halve = (first) => Math.ceil((first + last) / 2);
  let first = previous?.firstSeen ?? 0;
  if (previous?.keptTokens > FULL_SHARE * contextTokens) first = halve(first);
  if (overflowedFrom !== undefined) first = Math.max(first, halve(overflowedFrom));
  while (true) {
    try {
      const chunks = api.chat({ ...fields, messages: messagesOf(system, turns.slice(first)) }, signal);
      return await read(chunks, turn, () => {
        turn.firstSeen = first;
        onChange();
      });
    } catch (error) {
      if (error.code !== "context_length_exceeded" || first === last) throw error;
      first = halve(first);
    }
  }
}

/** A turn that got no answer is left out, since many templates insist that roles alternate. */
function messagesOf(system, turns) {
  const earlier = turns.slice(0, -1).filter((turn) => turn.content);
  return [
    ...(system.trim() ? [{ role: "system", content: system }] : []),
    ...earlier.flatMap((turn) => [
      { role: "user", content: turn.question },
      { role: "assistant", content: turn.content },
    ]),
    { role: "user", content: turns.at(-1).question },
  ];
}

async function read(chunks, turn, onChange) {
  for await (const { choices, usage, timings } of chunks) {
    const { delta = {}, finish_reason: finishReason } = choices[0] ?? {};
    turn.content += delta.content ?? "";
    turn.reasoning += delta.reasoning ?? "";
    if (finishReason === "length") turn.filledContext = true;
    if (usage) {
      turn.tokens = usage.completion_tokens;
      // Reasoning is not sent back.
      turn.keptTokens = usage.total_tokens - usage.completion_tokens_details.reasoning_tokens;
      turn.secondsToFirst = timings.prompt_ms / 1000;
      if (timings.predicted_ms) turn.tokensPerSecond = ((turn.tokens - 1) * 1000) / timings.predicted_ms;
    }
    onChange();
  }
}
