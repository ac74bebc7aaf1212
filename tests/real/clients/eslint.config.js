import js from "@eslint/js";

export default [{ ignores: ["installed"] }, js.configs.recommended];
