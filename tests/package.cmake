# Installs the C++ library from a finished build, moves it, and builds and runs examples/cpp against it.
#
# CTest runs it, with the BUILD folder and that build's CXX, GENERATOR, MAKE and SANITIZERS.
set(work "${BUILD}/package")
set(prefix "${work}/moved elsewhere")
file(REMOVE_RECURSE ${work})

function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ECHO STDOUT COMMAND_ERROR_IS_FATAL ANY)
endfunction()

run(${CMAKE_COMMAND} --install ${BUILD} --component cpp --prefix ${work}/installed)
file(RENAME ${work}/installed ${prefix})

# The flags hold the public headers to a user's warnings too.
run(${CMAKE_COMMAND} -S ${CMAKE_CURRENT_LIST_DIR}/../examples/cpp -B ${work}/examples -DCMAKE_PREFIX_PATH=${prefix}
    -DCMAKE_CXX_COMPILER=${CXX} -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON -G ${GENERATOR} -DCMAKE_MAKE_PROGRAM=${MAKE}
    "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Wpedantic -Werror ${SANITIZERS}")
run(${CMAKE_COMMAND} --build ${work}/examples)

foreach(example fused_product attention)
  foreach(backend interpreter emulator)
    run(${CMAKE_COMMAND} -E env HOCKET_BACKEND=${backend} ${work}/examples/${example})
  endforeach()
endforeach()
