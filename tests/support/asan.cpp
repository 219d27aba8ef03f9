// Only AddressSanitizer's builds link this file.

// The sanitizer guesses at the thread-local blocks of libraries that are loaded at run time, as UCX
// is, and now and then its leak check crashes on a wrong guess.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return "intercept_tls_get_addr=0";
}
