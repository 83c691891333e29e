const [marker, inputs, ...code] = require("fs").readFileSync(0, "utf8").split("\n");
const report = (error) => console.error(`\n${error}`.slice(0, 200));

function answer(solution, n) {
  try {
    const value = solution(n);
    if (typeof value !== "bigint" && !Number.isSafeInteger(value)) {
      throw new TypeError(`solve returned ${typeof value} ${value}, not an exact integer`);
    }
    return String(value);
  } catch (error) {
    report(error);
    return "!";
  }
}

try {
  const solution = new Function("require", "module", code.join("\n") + "\n;return solve")(require, {});
  console.log("\n" + [marker, ...inputs.split(" ").map((n) => answer(solution, Number(n)))].join(" "));
} catch (error) {
  report(error);
  process.exitCode = 1;
}
