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

async function replay(session, tensor, graph, scenario, tolerance) {
  const rows = scenario.steps[0].input_ids.length;
  const result = { name: scenario.name, passed: true, error: 0, reason: "" };
  let past = {};
  for (const { past: name, dtype, empty_shape: shape } of graph.states) {
    const Values = { float32: Float32Array, float16: Uint16Array, int64: BigInt64Array }[dtype];
    past[name] = tensor(dtype, new Values(shape.reduce((count, size) => count * size, rows)), [rows, ...shape]);
  }
  for (const step of scenario.steps) {
    try {
      const inputs = { ...past };
      for (const name of ["input_ids", "attention_mask", "position_ids"]) {
        inputs[name] = tensor("int64", BigInt64Array.from(step[name].flat(), BigInt), [rows, step[name][0].length]);
      }
      const outputs = await session.run(inputs);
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
 * model: a transformers.js model, or an onnxruntime InferenceSession.
 * Tensor: that library's Tensor class.
 * options: for a bare session, its `dtype` (the variant) and its `device`. `recording` replaces recorded_steps.json.
 */
export async function verify(model, Tensor, options = {}) {
  const session = model.sessions?.model ?? model;
  if (!session.run) throw new TypeError("Pass a model or an InferenceSession. Of a pipeline, pass its `model`.");
  const { format_version: version, graphs } = options.recording ?? (await recordedSteps());
  if (version === 2) throw new Error("This module replays only a text decoder. Run `exportkit verify` on this folder.");
  if (version !== 1) throw new Error("These recorded steps are not for this module. Use the two from one export.");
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
  const scenarios = [];
  for (const scenario of graph.scenarios) scenarios.push(await replay(session, tensor, graph, scenario, tolerance));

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
