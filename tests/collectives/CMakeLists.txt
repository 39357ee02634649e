include(Mpirun)

# The checks that hold on every transport are compiled once, and linked to two definitions of jobs.h.
add_library(collectives_checks OBJECT
  data.cpp groups_test.cpp large_test.cpp movement_test.cpp reduction_test.cpp)
fsdp_configure(collectives_checks)
fsdp_compile_in_batches(collectives_checks 8)
target_compile_options(collectives_checks PRIVATE -O1)
# Making and comparing values is most of the work, and no two threads share them.
set_source_files_properties(data.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=thread")
target_link_libraries(collectives_checks PUBLIC test_ranks test_expect)

fsdp_add_suite(collectives
  SOURCES arguments_test.cpp failure_test.cpp relays_test.cpp thread_jobs.cpp
  LINK collectives_checks)

add_executable(collectives_mpi_test mpi_job_test.cpp mpi_jobs.cpp)
fsdp_configure(collectives_mpi_test)
fsdp_compile_in_batches(collectives_mpi_test 8)
target_compile_options(collectives_mpi_test PRIVATE -O1)
target_link_libraries(collectives_mpi_test PRIVATE collectives_checks fsdp::mpi MPI::MPI_CXX)

function(fsdp_add_transport_test transport ranks)
  fsdp_add_mpirun_test(collectives.mpirun.${transport} RANKS ${ranks}
    COMMAND collectives_mpi_test --gtest_filter=-Slow*:HostJob* ${transport})
endfunction()
fsdp_add_transport_test(shared 3)
fsdp_add_transport_test(mpi 3)
fsdp_add_transport_test(mixed 5)
fsdp_add_mpirun_test(collectives.mpirun.SlowCounts RANKS 2 LABEL slow TIMEOUT 1200
  COMMAND collectives_mpi_test --gtest_filter=Slow* mpi)

# A process has one job, so each of these needs a launch of its own.
function(fsdp_add_job_test test transport)
  fsdp_add_mpirun_test(collectives.mpirun.HostJob.${test} RANKS 3 TIMEOUT 60 ${ARGN}
    COMMAND collectives_mpi_test --gtest_filter=HostJob.${test} ${transport})
endfunction()
fsdp_add_job_test(KnowsItsTopologyAndConcludesInSuccess shared)
fsdp_add_job_test(LeavesTheApplicationsMpiRunning mpi)
fsdp_add_job_test(FallsBackWithOneWarningIfMemoryCannotBeCreated shared)
fsdp_add_job_test(FallsBackWithOneWarningIfOneRankCannotMapIt shared)
fsdp_add_job_test(RefusesRanksThatDisagreeOnBackgroundThreads shared)
fsdp_add_job_test(ReportsTheLowestFailureWithoutConnecting shared)
fsdp_add_job_test(ReportsAnExceptionOnOneRankWhileOthersAreSending mixed)
fsdp_add_job_test(ReportsAMismatchOnce mpi)
fsdp_add_job_test(NoRankFinalizesOnceOneHasGivenUp shared)
fsdp_add_job_test(EndsWhenARankIsStopped mixed PRINTS_ONCE "error: rank 2 did not answer")
fsdp_add_job_test(EndsWhenARankNeverFinishes shared PRINTS_ONCE "error: rank 2 had not finished")

add_test(NAME collectives.HostJob.IsOneRankWithoutALauncher
  COMMAND collectives_mpi_test --gtest_filter=HostJob.IsOneRankWithoutALauncher shared)
set_tests_properties(collectives.HostJob.IsOneRankWithoutALauncher PROPERTIES LABELS mpirun TIMEOUT 60)

if(FSDP_WITH_CUDA)
  fsdp_add_mpirun_test(emulated.collectives.mpirun RANKS 3
    COMMAND collectives_mpi_test --gtest_brief=1 --gtest_filter=${FSDP_DEVICE_TESTS} mixed)
  fsdp_run_emulated(emulated.collectives.mpirun 0)
endif()
