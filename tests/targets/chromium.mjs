// node chromium.mjs ROOT QUERY PROMPT: serve ROOT, use examples/browser.html in Chromium, and print what it shows.
import { createReadStream, existsSync, statSync } from "node:fs";
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { extname, join } from "node:path";

const [root, query, prompt] = process.argv.slice(2);
const { chromium } = createRequire(join(root, "package.json"))("playwright-core");
const types = {
  ".html": "text/html",
  ".js": "text/javascript",
  ".mjs": "text/javascript",
  ".json": "application/json",
  ".wasm": "application/wasm",
};

const server = createServer((request, response) => {
  const file = join(root, new URL(request.url, "http://127.0.0.1").pathname);
  if (!existsSync(file) || !statSync(file).isFile()) return response.writeHead(404).end();
  const type = types[extname(file)] ?? "application/octet-stream";
  createReadStream(file).pipe(response.writeHead(200, { "content-type": type, "content-length": statSync(file).size }));
});
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));

const browser = await chromium.launch({
  executablePath: process.env.CHROMIUM,
  args: ["--enable-unsafe-webgpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1"],
});
try {
  const page = await browser.newPage();
  page.setDefaultTimeout(1_500_000);
  page.on("console", (message) => console.error(message.text()));
  page.on("pageerror", (error) => console.error(error));
  await page.addInitScript(() => {
    // SwiftShader offers subgroups, and then fails on onnxruntime's shaders that use them.
    const { requestDevice } = GPUAdapter.prototype;
    GPUAdapter.prototype.requestDevice = function ({ requiredFeatures = [], ...rest } = {}) {
      const kept = [...requiredFeatures].filter((name) => !name.includes("subgroup"));
      return requestDevice.call(this, { ...rest, requiredFeatures: kept });
    };
  });
  await page.goto(`http://127.0.0.1:${server.address().port}/examples/browser.html?${query}`);
  await page.waitForFunction(() => {
    const refused = document.querySelector("#verdict").textContent.includes("can't run");
    return !document.querySelector("button").disabled || (refused && location.search.includes("device="));
  });
  if (await page.isEnabled("button")) {
    await page.fill("#prompt", prompt);
    await page.click("button");
    await page.waitForSelector("button:enabled");
  }
  const pieces = await page.$eval("#answer", (answer) => [...answer.childNodes].map((node) => node.textContent));
  console.log(JSON.stringify({ verdict: await page.textContent("#verdict"), pieces }));
} finally {
  await browser.close();
  server.close();
}
