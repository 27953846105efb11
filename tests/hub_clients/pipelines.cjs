// Prints what the pipelines of transformers.js answer: node pipelines.cjs INSTALLED CALLS
const { createRequire } = require("node:module");
const path = require("node:path");

const [installed, calls] = process.argv.slice(2);
const { env, pipeline } = createRequire(path.join(installed, "any.js"))("@huggingface/transformers");
env.allowRemoteModels = false;
env.useFSCache = false;

async function main() {
  const answers = [];
  for (const { task, folder, input, dtype, ...options } of JSON.parse(calls)) {
    const pipe = await pipeline(task, path.resolve(folder), { dtype, local_files_only: true });
    const answer = await pipe(input, options);
    answers.push(answer.tolist ? answer.tolist() : answer);
    await pipe.dispose();
  }
  console.log(JSON.stringify(answers));
}

main();
