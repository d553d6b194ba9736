// Compiles what `lev-runs schema` printed in ajv, validates every fixture, and generates the types.
import assert from "node:assert/strict";
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import Ajv from "ajv/dist/2020.js";
import { compile } from "json-schema-to-typescript";

const fixtures = process.argv[2];
const read = (...path) => JSON.parse(readFileSync(join(...path), "utf8"));
console.warn = assert.fail; // Strict mode only logs some of its complaints.

const validators = {};
for (const name of ["meta", "context", "stages", "journal", "webhook"]) {
  validators[name] = new Ajv().compile(read(`${name}.json`));
  const types = await compile(read(`${name}.json`), name);
  assert.doesNotMatch(types, /export \w+ (?!UInt32)\w+\d\b/, "a type was generated twice");
  writeFileSync(`${name}.ts`, types);
}

let passed = 0;
function check(kind, document, where, expected = true) {
  const validate = validators[kind];
  assert.equal(validate(document), expected, `${where}: ${JSON.stringify(validate.errors)}`);
  passed += 1;
}

for (const path of readdirSync(fixtures, { recursive: true })) {
  const kind = basename(path, ".json");
  if (basename(path) === "run.lvr") {
    const data = readFileSync(join(fixtures, path));
    for (let at = 6; at < data.length; ) {
      const end = at + 8 + Number(data.readBigUInt64BE(at));
      check("journal", JSON.parse(data.subarray(at + 8, end)), `${path} at ${at}`);
      at = end;
    }
  } else if (path.endsWith(".json") && kind in validators && !path.startsWith("api-replies")) {
    check(kind, read(fixtures, path), path);
  }
}
const reply = (name) => read(fixtures, "api-replies", `${name}.json`);
check("meta", reply("run"), "the API's run");
for (const item of reply("runs").items) check("meta", item.meta, "the API's listing");
check("context", reply("context"), "the API's context");
check("stages", reply("stages").stages, "the API's stages");
check("webhook", JSON.parse(reply("webhook").body), "the webhook");

const meta = read(fixtures, "vectors/full/meta.json");
check("meta", { ...meta, status: "sleeping", waiting_on: { reason: "moon" } }, "newer words");
for (const wrong of [{ status: 1 }, { waiting_on: { reason: "children" } }, { waiting_on: { reason: 1 } }]) {
  check("meta", { ...meta, ...wrong }, JSON.stringify(wrong), false);
}
assert.ok(passed > 1000, "the fixtures were not found");
console.log(`documents: ${passed} passed, 0 failed`);
