// One of two ranks that all-reduce until a call fails. They meet through files, so they need no
// network in common. It takes its rank, and runs in a folder that is empty at first.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>
#include <vector>

#include <userbuffers/userbuffers.hpp>

namespace {

ub::Bootstrap file_bootstrap(int rank) {
  auto gather = [rank, step = 0](auto mine, auto all, auto timeout) mutable {
    const auto name = [now = step++](int of) { return std::to_string(now * 2 + of); };
    const auto size = static_cast<std::streamsize>(mine.size());
    std::ofstream(name(rank) + ".new").write(reinterpret_cast<const char*>(mine.data()), size);
    std::filesystem::rename(name(rank) + ".new", name(rank));
    const auto deadline = std::chrono::steady_clock::now() + 10 * timeout;
    for (int of = 0; of < 2; ++of) {
      while (!std::ifstream(name(of)).read(reinterpret_cast<char*>(&all[of * size]), size)) {
        if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("no peer came");
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    }
  };
  return ub::callback_bootstrap(rank, 2, gather);
}

int loop(int rank) {
  ub::UserBuffersManager manager(file_bootstrap(rank), {.backend = ub::Backend::host});
  ub::Communicator comm(manager);
  std::cout << manager.describe() << '\n';
  std::vector<int> values(100'000);
  for (int call = 0;; ++call) {
    std::ranges::fill(values, call + rank);
    comm.all_reduce(values.data(), values.data(), values.size(), ub::DataType::i32);
    if (std::ranges::count(values, 2 * call + 1) != std::ssize(values)) return 3;
    if (call == 10) std::cout << "running\n" << std::flush;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    return argc == 2 ? loop(std::stoi(argv[1])) : 2;
  } catch (const std::exception& error) {
    std::cout << error.what() << '\n';
    return 1;
  }
}
