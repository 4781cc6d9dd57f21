wrong_result:
  kind: failure
  cause: >-
    A device got a wrong result where the right one is known.
  remedy: >-
    Take it out of service, and look for its errors in `dmesg` or `nvidia-smi -q`. If every device fails, suspect
    torch, its libraries or the driver.
unstable_result:
  kind: failure
  cause: >-
    A device got two different results from the same inputs.
  remedy: >-
    Do the same as for `wrong_result`.
outvoted:
  kind: failure
  cause: >-
    A device's result differs from the one that most devices of its model get.
  remedy: >-
    Take it out of service, and look for its errors in `dmesg` or `nvidia-smi -q`.
devices_disagree:
  kind: failure
  cause: >-
    Devices of one model get different results, and a tie does not show which is wrong.
  remedy: >-
    Add another device of the same model, and run the check again.
refused:
  kind: failure
  cause: >-
    A device cannot run an operation that others of its model can.
  remedy: >-
    Read the error in the message, and treat the device as for `outvoted`.
slow_device:
  kind: failure
  cause: >-
    In two runs, a device took much longer for a matrix product than others of its model.
  remedy: >-
    Look for throttling with `hosts`, for a low power limit, and for another process on that device.
no_cases:
  kind: unverified
  cause: >-
    A device supports none of the chosen operations.
  remedy: >-
    Name other `operations` or `dtypes`.
nothing_repeated:
  kind: unverified
  cause: >-
    The devices could not repeat any operator of the script's first step, so nothing was compared.
  remedy: >-
    Read the ranks' logs. To test the devices without the script, leave it out of the job.
