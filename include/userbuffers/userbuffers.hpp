#pragma once

#include <userbuffers/bootstrap.hpp>
#include <userbuffers/communicator.hpp>
#include <userbuffers/error.hpp>
#include <userbuffers/manager.hpp>
#include <userbuffers/options.hpp>
#include <userbuffers/region.hpp>
#include <userbuffers/types.hpp>
#include <userbuffers/version.hpp>
