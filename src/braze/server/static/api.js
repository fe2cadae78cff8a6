// The server's routes, as the page uses them.

/** `status` is 0 if the server did not answer, or broke off. */
export class ApiError extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    Object.assign(this, { status, code });
  }
}

export class Api {
  key = "";

  async json(path, body) {
    return (await this.#request(path, body)).json();
  }

  /** Yields the chunks of a chat completion. Raises if the stream fails or ends early. */
  async *chat(fields, signal) {
    const body = { ...fields, stream: true, stream_options: { include_usage: true } };
    const response = await this.#request("v1/chat/completions", body, signal);
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    while (true) {
      const { value, done } = await reader.read().catch(() => ({ done: true }));
      if (done) throw new ApiError("the connection to the server was lost");
      const lines = (pending + value).split("\n");
      pending = lines.pop();
      for (const line of lines.filter((each) => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ApiError(chunk.error.message, 500, chunk.error.code);
        yield chunk;
      }
    }
  }

  async #request(path, body, signal) {
    const headers = { "Content-Type": "application/json" };
    // A proxy may want `Authorization` for its own login. A header holds bytes, not text.
    if (this.key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(this.key));
    const method = body ? "POST" : "GET";
    const options = { method, headers, body: JSON.stringify(body), signal, cache: "no-store" };
    const response = await fetch(path, options).catch(() => {
      throw new ApiError("the server cannot be reached");
    });
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({})); // A proxy's errors are not JSON.
    const message = error?.message ?? `the server answered with status ${response.status}`;
    throw new ApiError(message, response.status, error?.code);
  }
}
