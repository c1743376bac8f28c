#pragma once

/// Marks the public symbols of the shared library. All others are hidden.
#define USERBUFFERS_API __attribute__((visibility("default")))
