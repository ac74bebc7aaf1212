import js from "@eslint/js";

export default [
  { ignores: ["installed"] },
  js.configs.recommended,
  // tsc checks the dashboard's names, and knows which of them a browser has.
  { files: ["src/observe/dashboard/*.js"], rules: { "no-undef": "off" } },
];
