import rolemaker


class OnlyJudge(rolemaker.RoleMakerBase):
    def assign(self):
        return rolemaker.Plan(["judge"]), 0  # every rank's role, and this process's rank


assert OnlyJudge().role == "judge"
