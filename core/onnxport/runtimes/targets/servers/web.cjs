// Answers the messages of external.py with the onnxruntime-web of the folder that is its first
// argument. The second is the bundle to load, as a page would name it in its import.
"use strict";

const fs = require("node:fs");
const path = require("node:path");
const { createRequire } = require("node:module");
const v8 = require("node:v8");

const [folder, bundle] = process.argv.slice(2);
// V8 would spend a minute of a core on optimizing this bundle's huge setup functions. With a larger
// budget, it optimizes only the kernels that run for long.
if (bundle.endsWith("/webgpu")) v8.setFlagsFromString("--wasm-tiering-budget=1000000000");

// The runtime logs to the console, and that must not land among the answers.
console.log = console.info = console.debug = console.error;
const ort = createRequire(path.join(folder, "index.js"))(bundle);

const ARRAYS = {
  float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};
const NEWLINE = 10;

// Once the runtime has started threads, the pipes no longer block, and may not be ready.
function whenReady(call) {
  for (;;) {
    try {
      return call();
    } catch (error) {
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 1);
    }
  }
}

function readBytes(count) {
  const bytes = new Uint8Array(count);
  for (let done = 0; done < count; ) {
    const read = whenReady(() => fs.readSync(0, bytes, done, count - done, null));
    if (read === 0) process.exit(0);
    done += read;
  }
  return bytes;
}

function readMessage() {
  const line = [];
  for (let byte; (byte = readBytes(1)[0]) !== NEWLINE; ) line.push(byte);
  const message = JSON.parse(Buffer.from(line).toString());
  for (const part of message.tensors) part.data = readBytes(part.bytes).buffer;
  return message;
}

function write(bytes) {
  for (let done = 0; done < bytes.length; ) done += whenReady(() => fs.writeSync(1, bytes, done));
}

let session = null;

const CALLS = {
  version: async () => [{}, []],
  async unload() {
    await session?.release?.();
    session = null;
    return [{}, []];
  },
  async load(message) {
    await CALLS.unload();
    // A page gets further threads only if it is isolated, so one is the usual number.
    ort.env.wasm.numThreads = message.threads || 1;
    const externalData = message.data_files.map((name) => ({
      path: name,
      data: fs.readFileSync(path.join(path.dirname(message.path), name)),
    }));
    const options = { executionProviders: ["wasm"], externalData };
    session = await ort.InferenceSession.create(fs.readFileSync(message.path), options);
    return [{}, []];
  },
  async run(message) {
    const feeds = {};
    for (const { name, dtype, shape, data } of message.tensors) {
      if (!ARRAYS[dtype]) throw new Error(`It takes no ${dtype} tensor.`);
      feeds[name] = new ort.Tensor(dtype, new ARRAYS[dtype](data), shape);
    }
    const started = performance.now();
    const results = await session.run(feeds);
    const seconds = (performance.now() - started) / 1000;
    return [{ seconds }, message.outputs.map((name) => results[name])];
  },
};

async function serve() {
  for (;;) {
    const message = readMessage();
    let reply;
    let outputs = [];
    try {
      [reply, outputs] = await CALLS[message.call](message);
      reply.tensors = outputs.map(({ type, dims, data }) => ({
        dtype: type, shape: dims, bytes: data.byteLength,
      }));
    } catch (error) {
      // A C++ exception arrives as its address. After that or a trap, the module cannot go on.
      const isFatal = !(error instanceof Error) || error instanceof WebAssembly.RuntimeError;
      const text = error instanceof Error ? error.message : "it aborts, and gives no reason";
      [reply, outputs] = [{ error: text, is_fatal: isFatal }, []];
    }
    write(Buffer.from(`${JSON.stringify(reply)}\n`));
    for (const { data } of outputs) {
      write(new Uint8Array(data.buffer, data.byteOffset, data.byteLength));
    }
  }
}

serve();
