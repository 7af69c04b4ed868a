// Replays the steps that exportkit recorded beside this file, and compares with the original model's logits.
// A GPU or its driver can give wrong results with no error, so run this once on the visitor's device.

async function recordedSteps() {
  const url = new URL("recorded_steps.json", import.meta.url);
  try {
    return (await import(url.href, { with: { type: "json" } })).default;
  } catch (cause) {
    throw new Error(`Can't read ${url}. An export with --no-check has no recorded steps.`, { cause });
  }
}

// The largest difference from the recorded logits, less each token's mean difference, which changes no prediction.
// A NaN among a compared token's other logits counts too.
function difference(logits, dims, step) {
  let largest = step.expected.length ? 0 : Infinity;
  for (const { row, token, ids, logits: expected } of step.expected) {
    const start = (row * dims[1] + token) * dims[2];
    const ofToken = logits.subarray(start, start + dims[2]);
    if (!ofToken.every((logit) => logit < Infinity)) return Infinity;
    const differences = ids.map((id, index) => ofToken[id] - expected[index]);
    const mean = differences.reduce((sum, each) => sum + each, 0) / ids.length;
    largest = Math.max(largest, ...differences.map((each) => Math.abs(each - mean)));
  }
  return Number.isNaN(largest) ? Infinity : largest;
}

function release(tensors) {
  for (const each of Object.values(tensors)) if (each.location === "gpu-buffer") each.dispose();
}

const ARRAYS = { float32: Float32Array, float16: Uint16Array, int64: BigInt64Array, int32: Int32Array, bool: Uint8Array, uint8: Uint8Array };
const sizeOf = (shape) => shape.reduce((count, size) => count * size, 1);

// An input that the recording describes: by runs of one value each, or else with sin(i) / 4 as value number i.
// With `rows`, it describes one row, and all are alike.
function made(tensor, { dtype, runs }, shape, rows) {
  const size = sizeOf(shape);
  const values = new ARRAYS[dtype](size * (rows ?? 1));
  for (let at = 0, run = 0; at < size; run++) {
    const [value, count] = runs ? runs[run % runs.length] : [Math.sin(at) / 4, 1];
    values.fill(dtype === "int64" ? BigInt(value) : value, at, (at += count));
  }
  for (let row = 1; row < rows; row++) values.copyWithin(row * size, 0, size);
  return tensor(dtype, values, rows ? [rows, ...shape] : shape);
}

async function replayCall(session, tensor, call, tolerance) {
  const result = { name: call.name, error: 0, reason: "" };
  try {
    const outputs = await session.run(Object.fromEntries(call.inputs.map((each) => [each.name, made(tensor, each, each.shape)])));
    for (const { name, shape, scale, indices, values } of call.expected) {
      const data = await outputs[name].getData(true);
      const largest = Math.max(...indices.map((index, at) => Math.abs(Number(data[index]) - values[at])));
      const error = String(outputs[name].dims) === String(shape) && !Number.isNaN(largest) ? largest / scale : Infinity;
      result.error = Math.max(result.error, error);
      if (!(error <= Math.max(tolerance, call.tolerance))) result.reason ||= `${name} is off by ${error.toExponential(1)}`;
    }
  } catch (error) {
    result.reason = `the call raised: ${error?.message ?? error}`;
  }
  return { ...result, passed: !result.reason };
}

// All that a decoder may take, but for its states.
async function stepInputs(sessionOf, tensor, graph, step) {
  const integers = (values, shape) => tensor("int64", BigInt64Array.from(values.flat(2), BigInt), shape);
  const [rows, length] = [step.input_ids.length, step.input_ids[0].length];
  const inputs = {};
  for (const name of ["input_ids", "attention_mask", "position_ids"]) inputs[name] = integers(step[name], [rows, step[name][0].length]);
  const axes = graph.position_axes;
  if (axes) inputs.position_ids = integers(Array(axes).fill(step.position_ids), [axes, rows, length]);
  for (const each of graph.further_inputs ?? []) {
    inputs[each.name] = made(tensor, each, each.shape.map((size) => (size < 0 ? length : size)), rows);
  }
  if (graph.lookup) Object.assign(inputs, await sessionOf(graph.lookup).run({ input_ids: inputs.input_ids }));
  return inputs;
}

async function replay(sessionOf, tensor, graph, scenario, tolerance) {
  const session = sessionOf(graph.file);
  const rows = scenario.steps[0].input_ids.length;
  const result = { name: scenario.name, passed: true, error: 0, reason: "" };
  let past = {};
  for (const { past: name, dtype, empty_shape: shape } of graph.states) {
    past[name] = tensor(dtype, new ARRAYS[dtype](rows * sizeOf(shape)), [rows, ...shape]);
  }
  for (const step of scenario.steps) {
    try {
      const inputs = { ...past, ...(await stepInputs(sessionOf, tensor, graph, step)) };
      const outputs = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, inputs[name]])));
      release(past);
      past = Object.fromEntries(graph.states.map((state) => [state.past, outputs[state.present]]));
      const error = difference(await outputs.logits.getData(true), outputs.logits.dims, step) / step.scale;
      result.error = Math.max(result.error, error);
      if (!(error <= Math.max(tolerance, scenario.tolerance))) result.reason = `${step.name} is off by ${error.toExponential(1)}`;
    } catch (error) {
      result.reason = `${step.name} raised: ${error?.message ?? error}`;
    }
    if (result.reason) break;
  }
  release(past);
  return { ...result, passed: !result.reason };
}

/**
 * Resolves to { passed, verdict, device, scenarios }. Run nothing else on the model meanwhile.
 *
 * model: a transformers.js model, or an onnxruntime InferenceSession. For several graphs it is { sessions }, with each
 *   under the name of its file, such as `encoder_model`.
 * Tensor: that library's Tensor class.
 * options: for a bare session, its `dtype` (the variant) and its `device`. `recording` replaces recorded_steps.json.
 */
export async function verify(model, Tensor, options = {}) {
  const sessions = model.sessions ?? { model };
  const [session] = Object.values(sessions);
  if (!session?.run) throw new TypeError("Pass a model or an InferenceSession. Of a pipeline, pass its `model`.");
  const { format_version: version, graphs } = options.recording ?? (await recordedSteps());
  if (version !== 1 && version !== 2) throw new Error("These recorded steps are not for this module. Use the two from one export.");
  const dtype = session.config?.dtype ?? options.dtype ?? (graphs.length === 1 ? graphs[0].dtype : undefined);
  if (!dtype) throw new Error(`Pass this session's dtype: one of ${graphs.map((each) => each.dtype)}.`);
  const device = session.config?.device ?? options.device ?? "cpu";
  const graph = graphs.find((each) => each.dtype === dtype);
  if (!graph) throw new Error(`No steps are recorded for ${dtype}, only for ${graphs.map((each) => each.dtype)}.`);

  const tensor = (...parts) => {
    const made = new Tensor(...parts);
    return made.ort_tensor ?? made;
  };
  const tolerance = ["cpu", "wasm"].includes(device) ? graph.tolerance.cpu : graph.tolerance.gpu;
  const sessionOf = (file) => {
    const name = Object.keys(sessions).find((each) => file.startsWith(`onnx/${each}`));
    // transformers.js calls an encoder-decoder's encoder `model`
    const found = sessions[name ?? (file.startsWith("onnx/encoder_model") ? "model" : "")];
    if (!found) throw new Error(`This model has no session for ${file}. Pass the whole model, or { sessions }.`);
    return found;
  };
  const scenarios = [];
  for (const call of graph.encoder?.calls ?? []) scenarios.push(await replayCall(sessionOf(graph.encoder.file), tensor, call, tolerance));
  for (const scenario of graph.scenarios) scenarios.push(await replay(sessionOf, tensor, graph, scenario, tolerance));

  const failure = scenarios.find((each) => !each.passed);
  const passed = scenarios.length > 0 && !failure;
  const detail = failure ? `${failure.name}: ${failure.reason}` : `${scenarios.length} scenarios`;
  return { passed, verdict: `${passed ? "PASSED" : "FAILED"} on ${device}: ${detail}`, device, scenarios };
}

/**
 * Resolves to { model, device, reports } for the first device on which the model loads and passes.
 * Rejects if there is none.
 *
 * load: (device) => a promise of a transformers.js model or an InferenceSession on that device.
 * options: as for verify, and `devices`, in the order in which to try them.
 */
export async function loadVerified(load, Tensor, { devices = ["webgpu", "wasm"], ...options } = {}) {
  const recording = options.recording ?? (await recordedSteps());
  const reports = [];
  for (const device of devices) {
    let model;
    try {
      if (device === "webgpu" && globalThis.isSecureContext !== undefined && !(await navigator.gpu?.requestAdapter())) {
        throw new Error("this browser has no WebGPU adapter");
      }
      model = await load(device);
      reports.push(await verify(model, Tensor, { ...options, recording, device }));
    } catch (error) {
      reports.push({ passed: false, verdict: `FAILED on ${device}: ${error?.message ?? error}`, device, scenarios: [] });
    }
    if (reports.at(-1).passed) return { model, device: reports.at(-1).device, reports };
    await (model?.dispose ?? model?.release)?.call(model);
  }
  throw new Error(reports.map((report) => report.verdict).join("\n"), { cause: reports });
}
