#pragma once

/// Where the loader has found the library that `ub-run` preloads.
extern "C" [[gnu::visibility("default")]] const char* ub_preload_path();
