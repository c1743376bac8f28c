// UCX shares the process with the program: its signals, limits and locale.

#include <sys/resource.h>
#include <sys/wait.h>

#include <clocale>
#include <csignal>
#include <set>
#include <thread>

#include "network/support.hpp"
#include "support/scratch_file.hpp"
#include "transport/fabric.hpp"

namespace ub::test {
namespace {

using Handler = void (*)(int);

std::vector<Handler> handlers() {
  std::vector<Handler> all;
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action{};
    ::sigaction(signal, nullptr, &action);
    all.push_back(action.sa_handler);
  }
  return all;
}

void* signal_stack() {
  stack_t stack{};
  ::sigaltstack(nullptr, &stack);
  return stack.ss_sp;
}

TEST(UcxSignals, TheProgramsHandlersAndSignalStackStay) {
  in_own_process([] {
    ASSERT_NE(std::signal(SIGBUS, [](int /*signal*/) {}), SIG_ERR);
    const std::vector<Handler> before = handlers();
    const void* stack = signal_stack();
    EXPECT_TRUE(contains(detail::describe_ucx(), {"(1."}));
    run_world(two_nodes, reduce_once);
    EXPECT_EQ(handlers(), before);
    EXPECT_EQ(signal_stack(), stack);
  });
}

TEST(UcxSignals, UcxKeepsThoseThatTheUserGivesIt) {
  in_own_process([] {
    const ScopedVariable backtrace("UCX_HANDLE_ERRORS", "bt");
    const std::vector<Handler> before = handlers();
    run_world(two_nodes, reduce_once);
    EXPECT_NE(handlers()[SIGSEGV - 1], before[SIGSEGV - 1]);
    EXPECT_EQ(handlers()[SIGHUP - 1], before[SIGHUP - 1]);
  });
}

std::set<std::filesystem::path> threads() {
  return {std::filesystem::directory_iterator("/proc/self/task"), {}};
}

bool blocks(const std::filesystem::path& thread, int signal) {
  std::ifstream status(thread / "status");
  std::string word;
  while (status >> word && word != "SigBlk:") {
  }
  std::uint64_t mask = 0;
  status >> std::hex >> mask;
  return (mask >> (signal - 1) & 1) != 0;
}

TEST(UcxSignals, NoThreadOfTheNetworkTakesThem) {
  in_own_process([] {
    std::set<std::filesystem::path> own;
    run_world(two_nodes, [&](const Rank& rank) {
      const sigset_t none{};  // A program's thread takes signals, and a test's rank does not.
      ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
      if (rank.is_last()) own = threads();
      rank.barrier();
      detail::Group group(rank.bootstrap(), 30s);
      const detail::Nodes nodes(std::array{0, 1}, rank.index());
      const auto fabric = detail::open_ucx(group, nodes);
      const auto port =
          fabric->open_port(group, nodes, {nodes, *detail::host_driver().memory, {1, 1, 256}},
                            detail::Server::caller);
      EXPECT_FALSE(blocks("/proc/thread-self", SIGTERM));
      EXPECT_GE(threads().size(), own.size() + 3);  // Two progress threads, and UCX's.
      for (const auto& thread : threads()) {
        EXPECT_TRUE(own.contains(thread) || blocks(thread, SIGTERM)) << thread;
      }
      rank.barrier();
    });
  });
}

void set_limit(int resource, rlim_t value) {
  rlimit limit{};
  ::getrlimit(resource, &limit);
  limit.rlim_cur = value;
  ASSERT_EQ(::setrlimit(resource, &limit), 0);
}

TEST(UcxLimits, RunningOutOfDescriptorsIsAnErrorThatNamesTheLimit) {
  // The limit decides which of UCX's calls would be the first to find none.
  for (rlim_t limit = 100; limit < 108; ++limit) {
    in_own_process([&] {
      const ScopedVariable transport("UCX_TLS", limit % 2 == 0 ? "tcp" : "tcp,sm");
      set_limit(RLIMIT_NOFILE, limit);
      run_world(two_nodes, [&](const Rank& rank) {
        auto manager = rank.manager();
        std::vector<Communicator> comms;
        const auto use_them_up = [&] {
          while (comms.size() < limit) comms.emplace_back(manager);
        };
        EXPECT_TRUE(fails(use_them_up, ErrorCode::system, {"ulimit -n", std::to_string(limit)}));
        EXPECT_TRUE(Trial(rank, manager, {many}).run(comms.at(0)));
      });
    });
  }
}

TEST(UcxLimits, UnderALimitOnFileSizeSharedMemoryWorksOrTheErrorNamesTheLimit) {
  in_own_process([] {
    set_limit(RLIMIT_FSIZE, 1 << 20);
    const auto start = [](const Rank& rank) { return rank.manager(4096).describe(); };
    const ScopedVariable any("UCX_TLS", "sm");
    run_world(two_nodes, [&](const Rank& rank) { EXPECT_TRUE(contains(start(rank), {"sysv/"})); });
    const ScopedVariable only_files("UCX_TLS", "posix,self");
    run_world(two_nodes, [&](const Rank& rank) {
      EXPECT_TRUE(fails([&] { start(rank); }, ErrorCode::unsupported, {"`ulimit -f` is 1 MiB"}));
    });
  });
}

TEST(UcxLocale, SettingsAreReadAlikeWhereTheDecimalSignIsAComma) {
  if (!std::filesystem::exists("/usr/share/i18n/locales/fr_FR")) GTEST_SKIP() << "no locales";
  in_own_process([] {
    const ScratchFile scratch({});
    const std::string folder = scratch.folder();
    // NOLINTNEXTLINE(bugprone-command-processor)
    ASSERT_EQ(std::system(("localedef -i fr_FR -f ISO-8859-1 '" + folder + "/fr_FR'").c_str()), 0);
    const ScopedVariable path("LOCPATH", folder);
    ASSERT_NE(std::setlocale(LC_ALL, "fr_FR"), nullptr);
    // UCX reads the first for a context and the second for a worker.
    const ScopedVariable interval("UCX_KEEPALIVE_INTERVAL", "0.5s");
    const ScopedVariable idle("UCX_TCP_KEEPIDLE", "10.5s");
    const ScopedVariable transport("UCX_TLS", "tcp");
    run_world(two_nodes, [](const Rank& rank) {
      reduce_once(rank);
      EXPECT_STREQ(std::localeconv()->decimal_point, ",");
    });
  });
}

void suspend_this_process(std::chrono::milliseconds time) {
  const pid_t process = ::getpid();
  const pid_t helper = ::fork();
  if (helper == 0) {
    ::kill(process, SIGSTOP);
    std::this_thread::sleep_for(time);
    ::kill(process, SIGCONT);
    ::_exit(0);
  }
  ASSERT_EQ(::waitpid(helper, nullptr, 0), helper);
}

TEST(UcxSuspension, TimeInWhichTheJobDidNotRunDoesNotCountAgainstAHandshake) {
  in_own_process([] {
    bool was_suspended = false;
    run_world(two_nodes, [&](const Rank& rank) {
      // Rank 0 waits for rank 1's handshake, for half of the time-out, from the end of this step.
      const auto gather = [&, inner = rank.bootstrap()](auto mine, auto all, auto /*timeout*/) {
        inner.all_gather()(mine, all, 60s);
        const std::string_view record(reinterpret_cast<const char*>(mine.data()), mine.size());
        const bool is_connected = record.find("connecting to the other") != std::string_view::npos;
        if (!rank.is_last() || !is_connected) return;
        rank.delay(100ms);
        suspend_this_process(1500ms);
        was_suspended = true;
        rank.delay(100ms);
      };
      detail::Group group(callback_bootstrap(rank.index(), 2, gather), 2s);
      detail::open_ucx(group, detail::Nodes(std::array{0, 1}, rank.index()));
    });
    EXPECT_TRUE(was_suspended);
  });
}

}  // namespace
}  // namespace ub::test
